import os
import shutil
import sys
import tempfile

import numpy as np
import pytest
import soundfile
from hypothesis import settings

from tests.support import REPOSITORY, train_tiny

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    # One cache of compiled steps for the tests and the commands that they start.
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        cache = os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(prefix="bestrq-tests-")
        config.add_cleanup(lambda: shutil.rmtree(cache))
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    # Tests mostly wait for LLVM, which this halves. XLA's own passes still run.
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems():
    # Hypothesis reads every module's `__file__`. SpeechBrain's stand-ins for its moved modules
    # answer by importing optional packages, which fails if one is missing.
    if lazy := sys.modules.get("speechbrain.utils.importutils"):
        lazy.LazyModule.__file__ = None


# For SpeechBrain imported inside a test.
pytest_runtest_setup = pytest_collection_modifyitems


@pytest.fixture(scope="session")
def shared_data():
    path = REPOSITORY.parent / "shared" / "data"
    if not path.is_dir():
        pytest.skip("needs real audio in ../shared/data")
    return path


@pytest.fixture(scope="session")
def tiny_corpus(tmp_path_factory):
    """Twenty-one warbling tones of 2 to 3 s. Copy the folder before changing it."""
    folder, rng = tmp_path_factory.mktemp("corpus"), np.random.default_rng(0)
    for index in range(21):
        time = np.arange(32000 + 750 * index) / 16000
        pitch = rng.uniform(200, 900) * (1.5 + np.sin(rng.uniform(2, 9) * time))
        audio = 0.2 * np.sin(2 * np.pi * np.cumsum(pitch) / 16000) + rng.normal(0, 0.01, len(time))
        soundfile.write(folder / f"{index:02}.flac", audio, 16000)
    return folder


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory, tiny_corpus):
    """A finished run of six steps. Copy the folder before changing it."""
    return train_tiny(tmp_path_factory.mktemp("run"), tiny_corpus)


@pytest.fixture(scope="session")
def streaming_run(tmp_path_factory, tiny_corpus):
    return train_tiny(tmp_path_factory.mktemp("streaming"), tiny_corpus, presets="streaming")
