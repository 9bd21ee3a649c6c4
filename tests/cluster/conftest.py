from types import SimpleNamespace

import numpy as np
import pytest
import soundfile

from tests.cluster.hosts import Process, free_coordinator, meddled, member, quick
from tests.support import train_tiny, train_words


@pytest.fixture(scope="session")
def job(tmp_path_factory, tiny_corpus):
    """Two epochs of 100 utterances, validated on seven uneven ones."""
    folder, rng = tmp_path_factory.mktemp("job"), np.random.default_rng(0)
    clips = [soundfile.read(file)[0] for file in sorted(tiny_corpus.iterdir())]
    for split, audios in (("train", (clips * 5)[:100]), ("valid", clips[2::3])):
        (folder / split).mkdir()
        for index, audio in enumerate(audios):
            noisy = audio + rng.normal(0, 0.01, len(audio))
            soundfile.write(folder / split / f"{index:03}.wav", noisy, 16000)
    settings = {
        "data.valid": folder / "valid",
        # Dropout's draws are the one thing that depends on the layout.
        "model.dropout": 0,
        "train.steps": 1000,
        "train.epochs": 2,
        "train.eval_every": 20,
    }

    def words(workdir, more=()):
        return train_words(workdir, folder / "train", settings | dict(more))

    def train(workdir, more=()):
        return train_tiny(workdir, folder / "train", settings | dict(more))

    return SimpleNamespace(folder=folder, words=words, train=train)


@pytest.fixture(scope="session")
def alone(tmp_path_factory, job):
    """The job, done by one process on one device."""
    return job.train(tmp_path_factory.mktemp("alone"))


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """Starts a process that does not outlive the tests."""
    started = []

    def start(words, **options):
        started.append(Process(words, tmp_path_factory.mktemp("process"), **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def start_pair(start):
    def start_pair(words, accidents=("none", "none")):
        coordinator = free_coordinator()
        return [
            start(meddled(accident, *words, *member(rank, coordinator)), env=quick())
            for rank, accident in enumerate(accidents)
        ]

    return start_pair
