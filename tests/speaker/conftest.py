import pytest

from tests.speaker.voices import train_voices, write_voices


@pytest.fixture(scope="session")
def voices(tmp_path_factory):
    return write_voices(tmp_path_factory.mktemp("voices"))


@pytest.fixture(scope="session")
def run(tmp_path_factory, voices):
    return train_voices(tmp_path_factory.mktemp("speaker"), voices)


@pytest.fixture(scope="session")
def model(run):
    from bestrq_jax import load

    return load(run)
