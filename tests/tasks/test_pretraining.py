import math
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

from bestrq_jax.audio.normalisation import gather_statistics
from bestrq_jax.data.loader import stack_rows
from bestrq_jax.models.bestrq import Mask
from bestrq_jax.models.weights import Skeleton
from bestrq_jax.tasks.pretraining import Pretraining
from bestrq_jax.tasks.protocol import Metric, Seeds
from bestrq_jax.training.config import read_config
from tests.support import tiny_request


def task_and_model(overrides=()):
    task = Pretraining(tiny_request(overrides).config, Path())
    return task, jax.jit(lambda: task.build_model(nnx.Rngs(0), np.float32))()


@pytest.fixture(scope="module")
def tiny():
    return task_and_model()


def noise(samples):
    rng = np.random.default_rng(samples)
    return (rng.normal(size=samples) * rng.uniform(0, 0.3, samples)).astype(np.float32)


def batch_of(task, clips, rows=None):
    loaded = [task.example(clip, np.random.default_rng(len(clip)), True) for clip in clips]
    return stack_rows(task, loaded, max(map(len, clips)), rows or len(clips))


def first_codebook(model):
    return jax.tree.map(lambda x: x[0], model.quantizer.codebooks())


def count_parameters(presets):
    task = Pretraining(read_config(f"bestrq:{presets}").config, Path())
    skeleton = Skeleton(lambda rngs: task.build_model(rngs, np.float32))
    return sum(skeleton.shapes[name].size for name in skeleton.trained)


def test_the_sizes_are_the_published_ones():
    assert count_parameters("") == 94_029_024
    assert count_parameters("large") == pytest.approx(600e6, rel=0.05)


def test_frames_quantise_alike_together_and_singly(tiny):
    book, stacked = first_codebook(tiny[1]), noise(640).reshape(10, 64)
    together = book.similarities(stacked).argmax(1).tolist()
    assert together == [book.similarities(frame[None]).argmax() for frame in stacked]
    assert len(set(together)) > 5


def test_masked_features_reach_the_targets_but_not_the_logits(tiny):
    features = noise(40 * 16).reshape(1, 40, 16)
    changed = features.copy()
    changed[:, 8:16] = -features[:, 8:16]
    mask = Mask(np.array([[2, 3]]), np.array([2]), np.ones_like(features))

    @jax.jit
    def run(model, x):
        encoded = model(x, np.array([40]), mask)
        return model.head(encoded), model.loss(encoded, x, mask)[1].targets

    (logits, targets), (same_logits, new_targets) = run(tiny[1], features), run(tiny[1], changed)
    np.testing.assert_array_equal(logits, same_logits)
    assert (targets != new_targets).all()


def test_short_and_long_rows_are_each_masked_throughout(tiny):
    batch = batch_of(tiny[0], [noise(2 * 16000), noise(30 * 16000)])
    for positions, masked, frames in zip(
        batch["positions"], batch["masked"], (51, 751), strict=True
    ):
        hidden = np.unique(positions[:masked])
        assert len(hidden) / frames == pytest.approx(0.6, abs=0.02)
        assert hidden.max() < frames
        assert (hidden > frames / 2).mean() == pytest.approx(0.5, abs=0.15)


def test_chunks_are_drawn_as_the_recipe_says(tiny):
    rng, clip = np.random.default_rng(0), np.zeros(100, np.float32)
    rows = [tiny[0].example(clip, rng, True) for _ in range(3000)]
    size, left = (np.array([row[name] for row in rows]) for name in ("chunk_size", "left_chunks"))
    assert (size <= 32).mean() == pytest.approx(0.6, abs=0.03)
    assert (left[size <= 32] <= 32).mean() == pytest.approx(0.75, abs=0.03)
    assert (set(size[size < 99]), set(left[left < 99])) == (set(range(8, 33)), set(range(2, 33)))
    valid = tiny[0].example(clip, rng, False)
    assert (valid["chunk_size"], valid["left_chunks"]) == (8, 16)


def test_loss_and_gradients_do_not_depend_on_the_batch(tiny):
    task, model = tiny

    @jax.jit
    def loss_and_gradients(model, batch):
        return nnx.value_and_grad(lambda m: task.loss(m, batch, None)["loss"].total)(model)

    # Every remainder of the frame count by four, and one clip shorter than a window.
    clips = [noise(samples) for samples in (100, 6400, 6560, 6720, 6880)]
    singly = [loss_and_gradients(model, batch_of(task, [clip, noise(6900)])) for clip in clips]
    partner = loss_and_gradients(model, batch_of(task, [noise(6900)], rows=2))
    together = loss_and_gradients(model, batch_of(task, [*clips, noise(20000)], rows=7))
    longest = loss_and_gradients(model, batch_of(task, [noise(20000)], rows=7))
    expected = jax.tree.map(lambda p, n, *s: sum(s) - len(s) * p + n, partner, longest, *singly)
    for ours, theirs in zip(jax.tree.leaves(together), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4 * np.abs(theirs).max())


def test_statistics_weigh_frames_alike_under_any_grouping():
    zeros, twos = np.zeros((2, 1)), np.full((2, 1), 2.0)
    for blocks in ([zeros, twos], [np.vstack([zeros, twos])], [zeros[:1], zeros[1:], twos]):
        statistics = gather_statistics(blocks)
        assert (statistics.mean, statistics.std) == (1, 1)


def test_features_masks_and_lengths_follow_the_hop():
    task, model = task_and_model({"model.hop_ms": 20})
    batch = batch_of(task, [noise(4 * 16000)])
    features, frames = jax.jit(type(model).features)(model, batch["audio"], batch["samples"])
    assert frames == 204  # 201, and three in front.
    assert np.flatnonzero(np.abs(features[0]).sum(1)).tolist() == list(range(3, 204))
    assert batch["masked"] in (30, 31)
    assert batch["positions"].max() < 51


def test_a_dropped_layer_gets_no_gradient():
    task, model = task_and_model({"model.layer_drop": 0.5})
    batch = batch_of(task, [noise(8000)])
    gradient = jax.jit(nnx.grad(lambda m, seeds: task.loss(m, batch, seeds)["loss"].total))
    seen = set()
    for update in range(24):
        layers = gradient(
            model, Seeds(np.uint32(update), np.uint32(0), np.uint32(0))
        ).encoder.conformer.layers
        seen.add(tuple(np.abs(layers.norm.scale[...]).sum(1) > 0))
    assert len(seen) == 4


def test_scores_tell_learning_from_collapse(tiny):
    even, single = np.array([10.0, 10, 10, 10, 0]), np.array([40.0, 0, 0, 0, 0])
    sums = {"loss": 80.0, "targets": even, "predictions": single}
    scores = tiny[0].score({name: Metric(total, 40.0) for name, total in sums.items()}, [])
    expected = {"target_entropy": math.log(4), "code_perplexity": 4, "prediction_perplexity": 1}
    assert scores == pytest.approx({"loss": 2, **expected})
