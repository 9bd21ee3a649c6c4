"""What goes beyond the recipe: each option, and all of them with the `plus` preset."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

import bestrq_jax
from bestrq_jax.errors import UserError
from bestrq_jax.tasks.pretraining import draw_spans
from bestrq_jax.tasks.protocol import Seeds
from bestrq_jax.training.exporting import export_run
from tests.support import assert_same_weights, last_weights, logged, tiny_request, train_tiny
from tests.tasks.test_pretraining import batch_of, noise, task_and_model
from tests.torch_compat.models import drawn_weights, save_run, skeleton_of

EVERY_OPTION = {
    "model.codebooks": 2,
    "model.kl_weight": 0.1,
    "model.subsampling": 8,
    "model.positions": "rotary",
    "model.mask_span": 3,
    "model.clean_targets": True,
    "augment.babble": True,
    "augment.babble_voices": 1,
}


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny_corpus):
    return train_tiny(tmp_path_factory.mktemp("plus"), tiny_corpus, EVERY_OPTION, "plus,streaming")


@given(st.integers(1, 200), st.floats(0, 1), st.integers(1, 20), st.integers(0, 99))
def test_spans_mask_exactly_their_share_in_runs(frames, share, span, seed):
    masked = max(1, int(share * frames))
    positions = draw_spans(np.random.default_rng(seed), frames, masked, span)
    assert len(set(positions)) == masked and 0 <= positions.min() <= positions.max() < frames
    runs = np.split(positions, np.flatnonzero(np.diff(positions) != 1) + 1)
    assert sum(len(run) % span > 0 for run in runs) <= 1


def test_spans_cover_an_utterance_evenly():
    rng = np.random.default_rng(0)
    counts = np.bincount(np.concatenate([draw_spans(rng, 100, 58, 4) for _ in range(2000)]))
    assert counts[5:-5] / 2000 == pytest.approx(0.59, abs=0.05)


@pytest.mark.parametrize("clean", [False, True])
def test_clean_targets_ignore_what_is_done_to_the_input(clean):
    options = {"augment.clip": True, "model.clean_targets": clean}
    (task, model), seeds = task_and_model(options), Seeds(*np.zeros(3, np.uint32))
    batch = batch_of(task, [noise(8000)])
    forward = jax.jit(lambda batch: task.forward(model, batch, seeds))
    metrics, _, codes = forward(batch)
    plain_metrics, _, plain = forward(batch | {"augment.applied": ~batch["augment.applied"]})
    assert np.array_equal(codes.targets, plain.targets) == clean
    assert metrics["loss"].total != plain_metrics["loss"].total


def test_clean_targets_refuse_augmentation_that_moves_frames():
    with pytest.raises(UserError, match=r"augment\.time_shift is True.*moves frames"):
        task_and_model({"model.clean_targets": True, "augment.time_shift": True})


@pytest.mark.slow
def test_plus_resumes_exactly(run, tmp_path, tiny_corpus):
    for steps in (2, 6):
        train_tiny(tmp_path, tiny_corpus, EVERY_OPTION | {"train.steps": steps}, "plus,streaming")
    assert logged(tmp_path, name="loss") == logged(run, name="loss")
    assert_same_weights(tmp_path, run)


@pytest.mark.slow
def test_plus_streams_and_is_independent_of_the_batch(run):
    model, chunks = bestrq_jax.load(run), {"chunk_size": 3, "left_chunks": 2}
    assert model.frame_seconds == 0.08
    # An odd and an even count of the front end's frames.
    clips = [noise(samples) for samples in (15400, 16100, 50000)]
    for clip, beside in zip(clips[:2], model.embed(clips, **chunks), strict=False):
        assert len(beside) == len(clip) // 1280 + 1
        np.testing.assert_allclose(model.embed(clip, **chunks), beside, atol=1e-5)
        stream = model.stream(**chunks)
        parts = [*map(stream.push, np.array_split(clip, 7)), stream.finish()]
        np.testing.assert_allclose(np.concatenate(parts), beside, atol=1e-4)


@pytest.mark.slow
def test_what_speechbrain_cannot_build_is_refused_by_name_but_for_safetensors(run, tmp_path):
    with pytest.raises(UserError, match=r"model\.subsampling=8 and model\.positions=rotary"):
        export_run(run, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    export_run(run, tmp_path / "out", step=6, suffixes=[".safetensors"])
    np.testing.assert_equal(load_file(tmp_path / "out" / "model.safetensors"), last_weights(run))


def test_several_codebooks_export_as_the_recipe_with_the_first(tmp_path):
    config = tiny_request({"model.codebooks": 3}).config
    weights = drawn_weights(skeleton_of(config))
    export_run(save_run(tmp_path / "run", config, weights), tmp_path, suffixes=[".safetensors"])
    quantizer, head = (load_file(tmp_path / f"{n}.safetensors") for n in ("quantizer", "linear"))
    np.testing.assert_array_equal(quantizer["P"], weights["quantizer.projection"][:64])
    np.testing.assert_array_equal(quantizer["CB"], weights["quantizer.codebook"][:64])
    np.testing.assert_array_equal(head["w.weight"], weights["head.kernel"][:, :64].T)
