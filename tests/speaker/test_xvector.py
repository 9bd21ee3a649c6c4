"""The x-vector against plain forms, and against SpeechBrain's."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bestrq_jax
from bestrq_jax.data.classes import save_classes
from bestrq_jax.models.layers import Initialiser
from bestrq_jax.models.primitives import AXIS
from bestrq_jax.models.tdnn import convolution
from bestrq_jax.models.weights import Skeleton, weights_of
from bestrq_jax.models.xvector import XVector
from bestrq_jax.tasks.speaker import SpeakerID
from bestrq_jax.training.config import read_config
from tests.speaker.voices import TINY, voice


def build(assets, overrides=(), classes=28):
    config = read_config("speaker_id", {k: str(v) for k, v in dict(overrides).items()}).config
    save_classes(assets, [f"speaker '{index}'" for index in range(classes)])
    task = SpeakerID(config, assets)
    return task, Skeleton(lambda rngs: task.build_model(rngs, jnp.float32))


def drawn(skeleton):
    """No norm is the identity, and some have a negative scale."""
    rng, weights = np.random.default_rng(0), {}
    for name, like in skeleton.shapes.items():
        fan_in = math.prod(like.shape[:-1]) if name.endswith("kernel") else 4
        value = rng.normal(name.endswith("scale") * 0.8, fan_in**-0.5, like.shape)
        weights[name] = np.float32(0.5 + abs(value) if name.endswith("variance") else value)
    return weights


def training_step(skeleton, weights, audio, samples):
    """The loss, the running statistics and the gradients."""

    def loss(params):
        model, real = skeleton.bind(jax.tree.map(jnp.asarray, weights) | params), samples > 0
        _, log_probs = model(*model.features(audio, samples), real, training=True)
        running = {name: weights_of(model)[name] for name in skeleton.running}
        return -jnp.where(real, jnp.diagonal(log_probs), 0).sum(), running

    step = jax.value_and_grad(loss, has_aux=True)
    on_one_device = jax.vmap(lambda params, _: step(params), (None, 0), axis_name=AXIS)
    results = jax.jit(on_one_device)(skeleton.partition(weights)[0], np.zeros(1))
    return jax.tree.map(lambda each: np.asarray(each)[0], results)


def test_the_template_has_speechbrains_parameter_counts(tmp_path):
    _, skeleton = build(tmp_path)
    counts = {"xvector": 0, "classifier": 0}
    for name in skeleton.parameters:
        counts[name.partition(".")[0]] += skeleton.shapes[name].size
    assert counts == {"xvector": 4_209_044, "classifier": 279_068}


@pytest.mark.parametrize(("taps", "dilation", "inputs"), [(5, 1, 3), (3, 3, 128)])
def test_a_convolution_reflects_each_row_at_its_own_ends(taps, dilation, inputs):
    rng, reach, frames = np.random.default_rng(0), dilation * (taps // 2), np.arange(4, 27)
    x = np.float32(rng.normal(size=(len(frames), frames.max(), inputs)))
    kernel = np.float32(rng.normal(0, inputs**-0.5, (taps, inputs, inputs)))
    convolve = partial(convolution, dilation=dilation, dtype=jnp.float32, on_cpu=True)
    found = np.asarray(jax.jit(lambda kernel, *rest: convolve(kernel)(*rest))(kernel, x, frames))
    for row, count in enumerate(frames):
        wide = np.pad(x[row, :count], ((reach, reach), (0, 0)), "reflect")
        expected = sum(wide[dilation * tap :][:count] @ kernel[tap] for tap in range(taps))
        np.testing.assert_allclose(found[row, :count], expected, atol=3e-5)


def test_training_ignores_padding_and_filler_rows(tmp_path):
    _, skeleton = build(tmp_path, TINY)
    weights, samples = drawn(skeleton), np.array([3000, 2000, 2500, 1700])
    audio = np.stack([voice("ana", 6000, seed) for seed in range(6)])
    tight = training_step(skeleton, weights, audio[:4, :3000], samples)
    padded = training_step(skeleton, weights, audio, np.pad(samples, (0, 2)))
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-3), padded, tight)


def test_bf16_keeps_what_tells_similar_utterances_apart():
    def vectors(dtype):
        sizes = {"channels": [32, 64], "kernels": [3, 1], "dilations": [1, 1], "size": 16}
        model = XVector(8, **sizes, dtype=dtype, init=Initialiser(np.uint32(0)))
        found = model(x, np.full(len(x), x.shape[1]), training=False)
        return found - found.mean(0)

    # Long stretches of one noise have nearly the same statistics.
    x = np.random.default_rng(0).standard_normal((8, 20_000, 8), np.float32)
    exact, rounded = (jax.jit(partial(vectors, dtype))() for dtype in (jnp.float32, jnp.bfloat16))
    assert np.linalg.norm(rounded - exact) < 0.02 * np.linalg.norm(exact)


@pytest.mark.slow
def test_speechbrain_loads_an_export_and_agrees_in_inference_and_training(tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    inference = pytest.importorskip("speechbrain.inference")
    from bestrq_jax.training.checkpoints import Checkpoints, Progress
    from bestrq_jax.training.exporting import export_run
    from bestrq_jax.training.importing import import_run
    from bestrq_jax.training.run import Run

    run = Run(tmp_path / "run")
    run.claim(config="speaker_id", presets=[], command="")
    task, skeleton = build(run.assets)
    run.write_config(task.config)
    checkpoints, weights = Checkpoints(run.checkpoints), drawn(skeleton)
    checkpoints.save(Progress(), model=weights)
    checkpoints.wait()
    export_run(run.path, tmp_path / "out", suffixes=[".ckpt"])
    import_run(tmp_path / "out", read_config("speaker_id"), tmp_path / "back")
    ours = bestrq_jax.load(tmp_path / "back")
    monkeypatch.chdir(tmp_path)
    theirs = inference.EncoderClassifier.from_hparams(str(tmp_path / "out"))
    verifier = inference.SpeakerRecognition.from_hparams(str(tmp_path / "out"))
    for name in ("embedding_model", "classifier"):
        theirs.mods[name].load_state_dict(torch.load(tmp_path / f"out/{name}.ckpt"), strict=True)

    audio = np.stack([voice(name, 7000, seed) for name in ("ana", "zoë") for seed in range(3)])
    waves, vectors = torch.from_numpy(audio), np.stack(ours.embed(list(audio)))
    # Its pooling adds noise of up to 4e-5 around the offset that ours keeps.
    np.testing.assert_allclose(vectors, theirs.encode_batch(waves)[:, 0], rtol=1e-4, atol=1e-4)
    _, log_probs, _, labels = theirs.classify_batch(waves)
    predictions = ours.classify(list(audio))
    assert [each.label for each in predictions] == labels
    np.testing.assert_allclose([p for _, p in predictions], log_probs.exp(), atol=1e-4)
    score, _ = verifier.verify_batch(waves[:1], waves[-1:])
    assert ours.verify(audio[0], audio[-1]).score == pytest.approx(score.item(), abs=1e-4)

    pooling = type(theirs.mods.embedding_model.blocks[-2])
    monkeypatch.setattr(pooling, "_get_gauss_noise", lambda *_, **__: 5e-5)
    theirs.mods.train().requires_grad_(True)
    expected = -theirs.classify_batch(waves)[0].diagonal().sum()
    expected.backward()
    (loss, running), gradients = training_step(skeleton, weights, audio, np.full(6, 7000))
    assert loss == pytest.approx(expected.item(), rel=1e-4)
    table, state = task.converter.table(task.config), theirs.mods.state_dict(keep_vars=True)
    for key, value in table.only(running).to_torch(running).items():
        np.testing.assert_allclose(value, state[key], rtol=1e-4, atol=1e-4)
    for key, value in table.only(gradients).to_torch(gradients).items():
        wanted = state[key].grad.numpy()
        assert np.linalg.norm(value - wanted) < 1e-2 * np.linalg.norm(wanted), key
