"""The number of devices, accumulation, sharding and remat change nothing that is learned."""

import json
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from bestrq_jax.data.loader import blank_batch
from bestrq_jax.tasks.pretraining import Pretraining
from bestrq_jax.training.devices import Devices, with_shardings
from bestrq_jax.training.steps import REQUESTS, Steps
from tests.support import (
    REPOSITORY,
    bestrq,
    logged,
    tiny_request,
    train_tiny,
    train_words,
    with_devices,
)

NO_DROPOUT = {"model.dropout": 0, "train.seconds_per_update": 20}


@pytest.fixture(scope="module")
def one_call(tmp_path_factory, tiny_corpus):
    return train_tiny(tmp_path_factory.mktemp("run"), tiny_corpus, NO_DROPOUT)


def assert_same_losses(run, other):
    for split in ("train", "valid"):
        expected = logged(other, split, "loss")
        assert logged(run, split, "loss") == pytest.approx(expected, abs=1e-4)
    norms = logged(other, name="gradient_norm")
    assert logged(run, name="gradient_norm") == pytest.approx(norms, rel=1e-3)


def test_four_accumulation_steps_agree_with_one(tmp_path, tiny_corpus, one_call, capsys):
    train_tiny(tmp_path, tiny_corpus, NO_DROPOUT | {"train.seconds_per_device": 6.1})
    assert "batches:  2 x 3.0 s" in capsys.readouterr().err
    assert_same_losses(tmp_path, one_call)


@pytest.mark.parametrize(
    "options",
    [{}, pytest.param({"train.shard": True, "train.remat": True}, marks=pytest.mark.slow)],
    ids=str,
)
def test_four_devices_agree_with_one(tmp_path, tiny_corpus, one_call, options):
    words = train_words(tmp_path, tiny_corpus, NO_DROPOUT | options)
    assert "4 x cpu" in bestrq(*words, env=with_devices(4)).stderr
    assert_same_losses(tmp_path, one_call)


@pytest.mark.slow
def test_muon_on_sharded_matrices_agrees_with_one_device(tmp_path, tiny_corpus):
    options = NO_DROPOUT | {"train.optimiser": "muon"}
    words = train_words(tmp_path / "four", tiny_corpus, options | {"train.shard": True})
    assert "4 x cpu" in bestrq(*words, env=with_devices(4)).stderr
    assert_same_losses(tmp_path / "four", train_tiny(tmp_path / "one", tiny_corpus, options))


def test_the_default_batch_shrinks_until_it_fits(tmp_path, tiny_corpus, one_call, monkeypatch):
    monkeypatch.setattr(Devices, "memory", lambda self: 8 * 2**20)
    train_tiny(tmp_path, tiny_corpus, NO_DROPOUT)
    assert json.loads((tmp_path / "config.json").read_text())["train"]["seconds_per_device"] < 20
    assert_same_losses(tmp_path, one_call)


def compiled_facts():
    """Run on four devices."""
    facts = {}
    for shard in (True, False):
        config = tiny_request(NO_DROPOUT | {"train.shard": shard}).config
        steps = Steps(Pretraining(config, Path()), config, devices := Devices())
        weights, state = steps.abstract_weights, steps.abstract_state
        gradients = steps.zero_gradients.eval_shape()
        held = jax.tree.leaves((weights, state, gradients))
        facts[f"held, shard={shard}"] = sum(
            int(np.prod(x.sharding.shard_shape(x.shape))) for x in held
        )
    batch = with_shardings(blank_batch(steps.task, 47999, 8), devices.by_row)
    where = np.zeros(4, np.uint32)
    call = steps.accumulate.lower(weights, gradients, batch, state["loss_scale"], where).compile()
    requests = devices.place(np.zeros((4, REQUESTS), np.float32))
    update = steps.apply.lower(weights, state, *call.out_info, requests, np.zeros(2, "f")).compile()
    collective = r" (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)[-a-z]*\("
    for name, compiled in (("call", call), ("update", update)):
        facts[name] = re.findall(collective, compiled.as_text())
    print(json.dumps(facts))


def test_devices_meet_once_an_update_and_sharding_divides_their_state():
    code = "from tests.training.test_devices import compiled_facts; compiled_facts()"
    output = subprocess.check_output(
        [sys.executable, "-c", code], env=with_devices(4), cwd=REPOSITORY
    )
    facts = json.loads(output)
    assert (facts["call"], facts["update"]) == ([], ["all-reduce"])
    # The quantizer, which is large in so tiny a model, stays whole.
    assert facts["held, shard=True"] / facts["held, shard=False"] == pytest.approx(0.28, abs=0.04)
