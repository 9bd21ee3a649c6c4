import pytest

import bestrq_jax
from tests.ctc.tones import train_ctc, write_corpus


@pytest.fixture(scope="session")
def tones(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tones")
    for seed, (name, count) in enumerate({"train": 60, "valid": 7, "test": 7}.items()):
        write_corpus(folder, name, count, seed)
    return folder


@pytest.fixture(scope="session")
def ctc_run(tmp_path_factory, tones, streaming_run):
    """Given nothing of the features but the pretraining run. Copy it before changing it."""
    overrides = {"init_from": streaming_run, "data.test": tones / "test.csv"}
    return train_ctc(tmp_path_factory.mktemp("ctc"), tones, overrides)


@pytest.fixture(scope="session")
def recogniser(ctc_run):
    return bestrq_jax.load(ctc_run)
