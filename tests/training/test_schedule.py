import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bestrq_jax.data.plan import TrainingPlan
from bestrq_jax.training.checkpoints import Checkpoints, Progress
from bestrq_jax.training.config import read_config
from bestrq_jax.training.optimiser import Optimiser
from bestrq_jax.training.schedule import anneal, rates_of


def train(**values):
    return read_config("ctc", {f"train.{key}": value for key, value in values.items()}).config.train


def test_newbob_compares_with_the_last_score_and_not_the_best():
    progress, counts = Progress(1), []
    for score in (10, 9, 8.99, 12, 11, math.nan, 10, 0, 0):
        progress = anneal(progress, score).next()
        counts.append(progress.plateaus)
    assert counts == [0, 0, 1, 2, 2, 3, 3, 3, 4]
    np.testing.assert_allclose(rates_of(train(), progress, 0), [3e-4 * 0.5**4, 5e-5 * 0.7**4])


def test_a_linear_schedule_falls_by_epoch_or_by_step():
    by_epoch = train(schedule="linear", learning_rate=1e-3, epochs=35)
    rates = [rates_of(by_epoch, Progress(1), epoch)[0] for epoch in range(35)]
    np.testing.assert_allclose(rates, np.linspace(1e-3, 1e-4, 35))
    by_step = train(schedule="linear", learning_rate=1.0, decay_steps=10, warmup_steps=2)
    rates = [rates_of(by_step, Progress(step), 0)[0] for step in (1, 5, 10, 99)]
    np.testing.assert_allclose(rates, [0.5 * 0.91, 0.55, 0.1, 0.1])


@pytest.mark.parametrize("kind", ["adamw", "adadelta"])
def test_encoder_and_head_are_two_of_torchs_optimisers(kind):
    torch = pytest.importorskip("torch")
    rng, rates = np.random.default_rng(0), [0.1, 0.02]
    params = {name: rng.normal(size=3).astype("f") for name in ("head.w", "encoder.w")}
    ours = Optimiser(kind, 0.02, (0.9, 0.95), 1e-8, 0.01, clip_norm=5, loss_scale=1)
    make = {
        "adamw": lambda *args: torch.optim.AdamW(*args, (0.9, 0.95), 1e-8, 0.01),
        "adadelta": lambda *args: torch.optim.Adadelta(*args, 0.95, 1e-8, 0.01),
    }[kind]
    tensors = {name: torch.tensor(value) for name, value in params.items()}
    theirs = {name: make([tensors[name]], rate) for name, rate in zip(params, rates, strict=True)}
    state, first = ours.initial_state(params), dict(params)
    for size in (100, 1, 0.1):
        gradients = {"head.w": size * rng.normal(size=3), "encoder.w": rng.normal(size=3)}
        params, state, _ = ours.update(params, state, gradients, 1.0, 1.0, rates, scaled=False)
        for name, tensor in tensors.items():
            tensor.grad = torch.tensor(gradients[name]).float()
            torch.nn.utils.clip_grad_norm_([tensor], 5)
            theirs[name].step()
    for name, tensor in tensors.items():
        moved = tensor.numpy() - first[name]
        np.testing.assert_allclose(params[name] - first[name], moved, rtol=1e-3, atol=3e-7)


def test_the_best_checkpoint_is_by_rank_and_then_by_loss(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    for step, (loss, wer) in enumerate([(1.0, 0.5), (2.0, 0.2), (3.0, 0.2), (0.1, math.nan)], 1):
        checkpoints.save(Progress(step, step, loss, wer), model={"w": np.ones(1)})
    checkpoints.wait()
    assert checkpoints.choose() == 2


@given(st.integers(1, 300), st.integers(1, 40), st.integers(0, 9))
def test_updates_counted_in_rows_hold_each_row_once(count, rows, seed):
    samples = np.random.default_rng(seed).integers(1000, 200_000, count)
    plan = TrainingPlan(samples, rows_per_update=rows, epochs=1, seed=seed, most_buckets=5)
    updates = [np.concatenate([group.rows for group in plan[i]]) for i in range(len(plan))]
    assert sorted(np.concatenate(updates)) == list(range(count))
    assert max(map(len, updates)) <= 1.5 * rows + 1
    assert abs(len(updates) - count / rows) <= 1
