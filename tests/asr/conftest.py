import shutil

import pytest

import bestrq_jax
from tests.asr.stages import train_asr, train_lm, train_tokenizer
from tests.ctc.tones import write_corpus


@pytest.fixture(scope="session")
def tones(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tones")
    for seed, (name, count) in enumerate({"train": 60, "valid": 7, "test": 7}.items()):
        write_corpus(folder, name, count, seed)
    return folder


@pytest.fixture(scope="session")
def lm_run(tmp_path_factory, tones):
    """Its tokenizer's run is gone."""
    tokenizer = train_tokenizer(tmp_path_factory.mktemp("tokenizer"), tones / "train.csv")
    values = {"tokenizer": tokenizer, "data.valid": tones / "valid.csv"}
    run = train_lm(tmp_path_factory.mktemp("lm"), tones / "train.csv", values)
    shutil.rmtree(tokenizer)
    return run


@pytest.fixture(scope="session")
def asr_run(tmp_path_factory, tones, lm_run):
    """Given only a language model, whose run is gone. Copy it before changing it."""
    lm = shutil.copytree(lm_run, tmp_path_factory.mktemp("gone") / "lm")
    run = train_asr(tmp_path_factory.mktemp("asr"), tones, {"lm": lm})
    shutil.rmtree(lm)
    return run


@pytest.fixture(scope="session")
def recogniser(asr_run):
    return bestrq_jax.load(asr_run)


@pytest.fixture(scope="session")
def other_lm(tmp_path_factory, lm_run):
    """As many tokens as `lm_run` has, but other ones."""
    folder = tmp_path_factory.mktemp("other")
    (folder / "text.txt").write_text("X Y Z\n")
    tokenizer = train_tokenizer(folder / "tokenizer", folder / "text.txt")
    run = shutil.copytree(lm_run, folder / "lm")
    shutil.copy(tokenizer / "assets" / "tokenizer.model", run / "assets")
    return run
