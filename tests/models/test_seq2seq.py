from dataclasses import asdict, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bestrq_jax.errors import UserError
from bestrq_jax.models import convolution
from bestrq_jax.models.crdnn import CRDNN
from bestrq_jax.models.encoder import SpeechEncoder
from bestrq_jax.models.primitives import AXIS
from bestrq_jax.models.rnn_lm import LanguageModel
from bestrq_jax.models.seq2seq import Search, Seq2Seq
from bestrq_jax.models.weights import weights_of
from bestrq_jax.torch_compat import seq2seq_tables as tables
from tests.models.random_weights import (
    assert_same_gradients,
    draw,
    parameter_count,
    quick_jit,
    skeleton_of,
)

# The radius is so short that the attention's filters work in several blocks.
ENCODER = {
    "mels": 12,
    "conv_channels": (3, 4),
    "rnn_layers": 1,
    "rnn_width": 6,
    "dense_layers": 1,
    "dense_width": 7,
}
DECODER = {
    "vocabulary": 12,
    "embedding": 5,
    "decoder_width": 8,
    "attention_width": 9,
    "location_channels": 2,
    "location_radius": 3,
}
LM = {"vocabulary": 12, "embedding": 4, "layers": 1, "width": 5, "dense_width": 0}
RNG = np.random.default_rng(0)
TOKENS = np.pad(RNG.integers(1, 12, (5, 3)), ((0, 0), (1, 0)))
AUDIO = RNG.normal(0, 0.1, (5, 6700)).astype("f")
SAMPLES = np.array([6700, 3700, 2900, 700, 1])


def recogniser(encoder=ENCODER, decoder=DECODER, dropout=0.0, dtype=jnp.float32):
    def build(**rest):
        crdnn = CRDNN(**encoder, dropout=dropout, **rest)
        return Seq2Seq(encoder=crdnn, **decoder, dropout=dropout, **rest)

    return skeleton_of(build, dtype)


@pytest.fixture(scope="module")
def skeleton():
    return recogniser()


@pytest.fixture(scope="module")
def torch():
    pytest.importorskip("speechbrain")
    import torch

    # On a busy machine, its threads spend tiny operations waiting for each other.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield torch
    torch.set_num_threads(threads)


def peer_of(weights, encoder=ENCODER, decoder=DECODER):
    from tests.models.peer_seq2seq import PeerRecogniser

    peer = PeerRecogniser(encoder | {"dropout": 0.0}, decoder | {"dropout": 0.0})
    return peer.load_weights(weights).eval()


@partial(quick_jit, static_argnums=0)
def forward(skeleton, weights, audio, samples):
    model = skeleton.bind(weights)
    encoded, lengths = model.encode(*model.encoder.features(audio, samples))
    tokens = TOKENS[: len(audio)]
    return lengths, encoded, model.ctc_logits(encoded), model.log_probs(encoded, lengths, tokens)


def assert_rows_are_speechbrains(torch, peer, results, rows):
    lengths, *outputs = jax.device_get(results)
    for row in rows:
        with torch.no_grad():
            encoded = peer.encode(peer.features(torch.tensor(AUDIO[row, None, : SAMPLES[row]])))
            log_probs = peer.log_probs(encoded, torch.ones(1), torch.tensor(TOKENS[row, None]))
            expected = encoded, peer.ctc_logits(encoded), log_probs
        assert lengths[row] == encoded.shape[1]
        for ours, [theirs] in zip(outputs, expected, strict=True):
            np.testing.assert_allclose(ours[row, : len(theirs)], theirs, atol=1e-4, rtol=0)


def test_the_full_size_has_the_references_parameter_count():
    assert parameter_count(recogniser({}, {})) == 119_881_514


def test_each_row_of_a_padded_batch_is_speechbrains_result_for_it_alone(skeleton, torch):
    weights = draw(skeleton)
    results = forward(skeleton, weights, AUDIO, SAMPLES)
    assert_rows_are_speechbrains(torch, peer_of(weights), results, range(4))


@pytest.mark.slow
def test_the_full_size_gives_speechbrains_results_too(torch, monkeypatch):
    monkeypatch.setattr(torch.nn.init, "orthogonal_", lambda overwritten: overwritten)
    skeleton = recogniser({}, {})
    weights = draw(skeleton)
    results = forward(skeleton, weights, AUDIO[:2], SAMPLES[:2])
    assert_rows_are_speechbrains(torch, peer_of(weights, {}, {}), results, range(2))


def test_a_row_depends_on_neither_its_neighbours_nor_its_padding_however_short(skeleton):
    weights = draw(skeleton)
    lengths, encoded, _, log_probs = jax.device_get(forward(skeleton, weights, AUDIO, SAMPLES))
    assert list(lengths) == [10, 6, 4, 1, 1] and np.isfinite(log_probs).all()
    for row, length in enumerate(lengths):
        audio, samples = np.full_like(AUDIO, 9), np.full_like(SAMPLES, 5000)
        audio[row, : SAMPLES[row]], samples[row] = AUDIO[row, : SAMPLES[row]], SAMPLES[row]
        _, moved, _, moved_probs = jax.device_get(forward(skeleton, weights, audio, samples))
        np.testing.assert_array_equal(moved[row, :length], encoded[row, :length])
        np.testing.assert_array_equal(moved_probs[row], log_probs[row])


def training_step(skeleton, features, frames):
    """The gradients of a loss over the first three rows, and the weights after the call."""

    def loss(trained, rest):
        model, seed = skeleton.bind(trained | rest), jnp.uint32(1)
        encoded, lengths = model.encode(features, frames, seed=seed)
        log_probs = model.log_probs(encoded, lengths, TOKENS[: len(frames)], seed=seed)
        ctc = model.ctc_logits(encoded)[:3, :7]
        return jnp.sin(log_probs[:3]).sum() + jnp.sin(ctc).sum(), weights_of(model)

    mesh = jax.sharding.Mesh(jax.devices()[:1], AXIS)
    everywhere = {"in_specs": jax.P(), "out_specs": jax.P(), "check_vma": False}
    return quick_jit(jax.shard_map(jax.grad(loss, has_aux=True), mesh=mesh, **everywhere))


FEATURES, FRAMES = RNG.normal(size=(4, 36, 12)).astype("f"), np.array([30, 30, 30, 0])


def assert_trains_as_speechbrain(torch, skeleton):
    weights, table = draw(skeleton), tables.crdnn_recogniser(ENCODER)
    step = training_step(skeleton, FEATURES, FRAMES)
    gradients, after = jax.device_get(step(*skeleton.partition(weights)))
    peer = peer_of(weights).train()
    encoded = peer.encode(torch.tensor(FEATURES[:3, :30]))
    log_probs = peer.log_probs(encoded, torch.ones(3), torch.tensor(TOKENS[:3]))
    (log_probs.sin().sum() + peer.ctc_logits(encoded).sin().sum()).backward()
    assert_same_gradients(table, gradients, peer.model, "model")
    tensors = table.to_torch(after)
    for name in ("running_mean", "running_var"):
        key = f"model.0.DNN.block_0.norm.norm.{name}"
        np.testing.assert_allclose(tensors[key], peer.state_dict()[key], atol=1e-5)


def test_training_with_padding_and_a_filler_gives_speechbrains_gradients_without(skeleton, torch):
    assert_trains_as_speechbrain(torch, skeleton)


@pytest.mark.slow
def test_the_forms_for_a_gpu_give_them_too(skeleton, torch, monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *x, cpu, default: default(*x))
    jax.clear_caches()
    assert_trains_as_speechbrain(torch, skeleton)
    jax.clear_caches()


@pytest.mark.slow
def test_a_bf16_step_with_dropout_lowers_for_a_gpu_with_its_own_convolutions():
    skeleton = recogniser(dropout=0.1, dtype=jnp.bfloat16)
    traced = training_step(skeleton, FEATURES, FRAMES).trace(*skeleton.partition(skeleton.shapes))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("stablehlo.convolution") == 3 * 3 and "xbf16>" in text
    assert {leaf.dtype.name for leaf in jax.tree.leaves(traced.out_info)} == {"float32"}


def test_wide_convolutions_equal_direct_ones_over_several_chunks():
    x, direction = (RNG.normal(size=(3, 28, 38, 32)).astype("f") for _ in range(2))
    kernel, frames = RNG.normal(0, 0.06, (3, 3, 32, 32)).astype("f"), np.array([28, 13, 2])
    direction *= (np.arange(28) < frames[:, None])[..., None, None]

    @partial(quick_jit, static_argnums=0)
    def run(convolve, x, kernel):
        y, pull = jax.vjp(lambda *arrays: convolve(*arrays, frames, jnp.float32), x, kernel)
        return y * (direction != 0), *pull(direction)

    results = (run(convolve, x, kernel) for convolve in (convolution.convolve, convolution._direct))
    for ours, direct in zip(*results, strict=True):
        np.testing.assert_allclose(ours, direct, atol=1e-5 * np.abs(direct).max())


@pytest.mark.slow
def test_a_conformer_can_be_the_encoder():
    def build(**rest):
        sizes = {"conv_channels": (4, 2), "layers": 1, "width": 8, "heads": 2, "ffn": 8}
        front = {"mels": 12, "window_ms": 25, "hop_ms": 10, "floor": "relative"}
        options = {"normalisation": "sentence", "kernel": 3, "dropout": 0.1, "remat": False}
        return Seq2Seq(
            encoder=SpeechEncoder(**sizes, **front, **options, **rest), **DECODER, **rest
        )

    skeleton, table = skeleton_of(build, jnp.bfloat16), tables.conformer_recogniser()
    weights = draw(skeleton)
    lengths, _, _, log_probs = jax.device_get(forward(skeleton, weights, AUDIO, SAMPLES))
    assert list(lengths) == [11, 6, 5, 2, 1]
    np.testing.assert_allclose(np.exp(log_probs).sum(-1), 1, atol=1e-5)
    np.testing.assert_equal(table.from_torch(table.to_torch(weights), skeleton.shapes), weights)


def test_a_file_gives_back_its_sizes_and_weights():
    encoder = ENCODER | {"rnn_layers": 3, "dense_layers": 2}
    skeleton, table = recogniser(encoder), tables.crdnn_recogniser(encoder)
    weights = draw(skeleton)
    tensors = table.to_torch(weights)
    assert tables.recogniser_sizes(tensors, "a file") == (encoder, DECODER)
    np.testing.assert_equal(table.from_torch(tensors, skeleton.shapes), weights)
    with pytest.raises(UserError, match=r"a file has no usable 0\.CNN"):
        tables.recogniser_sizes({}, "a file")


def test_mels_that_cannot_be_pooled_are_refused():
    with pytest.raises(UserError, match=r"model.mels \(23\) must be a multiple of 4"):
        recogniser({"mels": 23})


FULL = Search(beam=4, n_best=2, ctc_weight=0.3)
LIGHT = replace(FULL, lm_weight=0.0, ctc_weight=0.0)


@pytest.fixture(scope="module")
def search(skeleton):
    lm = skeleton_of(partial(LanguageModel, **LM))

    @quick_jit
    def run(weights, lm_weights, encoded, lengths, settings):
        return skeleton.bind(weights).search(encoded, lengths, settings, lm.bind(lm_weights))

    return run, lm


@pytest.mark.parametrize(
    "settings", [LIGHT, replace(FULL, ctc_weight=0.0), FULL, replace(LIGHT, max_shift=9)]
)
def test_a_batched_search_gives_speechbrains_result_for_each_row(skeleton, search, torch, settings):
    from tests.models.peer_seq2seq import PeerLM

    (run, lm), lengths, ended = search, np.array([12, 9, 5]), []
    peer, peer_lm = peer_of(draw(skeleton)), PeerLM(LM)
    searcher = peer.searcher(asdict(settings) | {"n_best": 1}, peer_lm)
    for seed in range(5):
        weights, lm_weights = draw(skeleton, seed, gain=2), draw(lm, seed, gain=2)
        weights["head.bias"][0] += 1
        encoded = np.random.default_rng(seed).normal(size=(3, 12, 7)).astype("f")
        ours = jax.device_get(run(weights, lm_weights, encoded, lengths, settings))
        peer.load_weights(weights)
        peer_lm.load_weights(lm_weights)
        for row, length in enumerate(lengths):
            with torch.no_grad():
                [tokens], _, [score], _ = searcher(
                    torch.tensor(encoded[row, None, :length]), torch.ones(1)
                )
            if score < -1e10:
                # Every hypothesis was ruled out, after which SpeechBrain picks arbitrary tokens.
                assert not ours.ended[row, 0]
                continue
            ended.append(ours.ended[row, 0])
            # SpeechBrain drops the last token of a sentence that it cut off.
            assert list(ours.tokens[row, 0, : ours.lengths[row, 0] - (not ended[-1])]) == tokens
            assert ours.scores[row, 0] == pytest.approx(float(score), abs=1e-4)
    assert len(ended) >= 10 and any(ended)
