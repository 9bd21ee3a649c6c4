"""Times the language model's and the recogniser's updates, and beam search, beside SpeechBrain's.

    python -m benchmarks.seq2seq [--full]
    python -m benchmarks.seq2seq --run RUN --data MANIFEST

The peer is our export of the same weights, on rows without padding. With a trained run, it counts
the transcripts that are the same.
"""

import argparse
import math
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import sides

ROWS, SAMPLES, FRAMES = 8, 47_999, 75
SENTENCES, SENTENCE_TOKENS = 80, 48
# The template's search, at either size.
SEARCH = {
    "decode.temperature": 1.25,
    "decode.lm_temperature": 1.25,
    "decode.lm_weight": 0.5,
    "decode.ctc_weight": 0.0,
    "decode.coverage_weight": 1.5,
    "decode.end_threshold": 1.5,
}


def draw(name: str, *shape: int, tokens: int = 0) -> np.ndarray:
    rng = np.random.default_rng(list(name.encode()))
    return rng.integers(1, tokens, shape) if tokens else rng.normal(0, 0.1, shape).astype("f")


def make_runs(folder: Path, full: bool) -> None:
    """The runs `lm` and `asr` with first weights, and their exports."""
    from bestrq_jax.data.tokenizer import BLANK, Characters
    from bestrq_jax.tasks.asr_lm import Borrowed
    from bestrq_jax.training.config import read_config
    from bestrq_jax.training.exporting import export_run
    from bestrq_jax.training.other_runs import open_other

    def letters(size: int) -> Characters:
        return Characters([BLANK, *(chr(0x4E00 + index) for index in range(1, size))])

    def with_lm(assets: Path) -> None:
        tokenizer.save(assets)
        Borrowed.of(open_other(folder / "scorer")).store(assets)

    tokenizer, switches = letters(1000 if full else 28), read_config("asr").config.augment
    plain = {f"augment.{key}": False for key, value in switches.items() if value is True}
    plain |= SEARCH | {"model.normalisation": "utterance"}
    sides.untrained_run(folder / "lm", "lm", fill=letters(1000).save)
    sides.untrained_run(
        folder / "scorer", "lm:decoding" if full else "lm:small", {}, tokenizer.save
    )
    sides.untrained_run(folder / "asr", "asr" if full else "asr:small", plain, with_lm)
    for name in ("lm", "asr"):
        export_run(folder / name, folder / f"{name}-export", suffixes=[".ckpt"])


def exported(folder: Path, *, training: bool = False) -> Any:
    """The export's `hparams`, with its weights."""
    from speechbrain.inference.interfaces import Pretrained

    model = Pretrained.from_hparams(str(folder), freeze_params=not training)
    return model.hparams


def peer_update(module: Any, optimiser: Any, loss_of: Any) -> sides.Job:
    import torch

    def update() -> float:
        optimiser.zero_grad()
        (loss := loss_of()).backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 5.0)
        optimiser.step()
        return loss.item()

    module.train()
    return update


def our_lm(folder: Path) -> sides.Job:
    from bestrq_jax.data.text import SAMPLES_A_TOKEN
    from bestrq_jax.training.saved import open_saved

    saved, text = open_saved(folder / "lm"), draw("text", SENTENCES, SENTENCE_TOKENS, tokens=1000)
    rows = [{"tokens": np.r_[0, row], "length": np.array(len(row))} for row in text]
    return sides.our_update(saved.task, rows, SENTENCE_TOKENS * SAMPLES_A_TOKEN, saved.weights)


def peer_lm(folder: Path) -> sides.Job:
    import torch
    from speechbrain.nnet.losses import nll_loss

    model = exported(folder / "lm-export", training=True).lm_model
    targets = torch.tensor(draw("text", SENTENCES, SENTENCE_TOKENS, tokens=1000))
    inputs, whole = torch.nn.functional.pad(targets[:, :-1], (1, 0)), torch.ones(SENTENCES)
    adam = torch.optim.Adam(model.parameters(), 1e-4, fused=True)
    return peer_update(
        model, adam, lambda: nll_loss(model(inputs)[0].log_softmax(-1), targets, whole)
    )


def transcripts(vocabulary: int) -> np.ndarray:
    """About 4 pieces or 12 characters a second."""
    return draw("words", ROWS, 11 if vocabulary > 100 else 35, tokens=vocabulary)


def our_recogniser(folder: Path) -> sides.Job:
    from bestrq_jax.training.saved import open_saved

    saved = open_saved(folder / "asr")
    words = transcripts(saved.task.tokenizer.size)
    saved.task.most_tokens = [(0, words.shape[1])]
    sizes = {"samples": np.array(SAMPLES), "length": np.array(words.shape[1])}
    audio = draw("audio", ROWS, SAMPLES)
    rows = [sizes | {"audio": x, "tokens": y} for x, y in zip(audio, words, strict=True)]
    return sides.our_update(saved.task, rows, SAMPLES, saved.weights)


def peer_recogniser(folder: Path, full: bool) -> sides.Job:
    import torch
    from speechbrain.nnet.losses import ctc_loss, nll_loss

    peer, pad = exported(folder / "asr-export", training=True), torch.nn.functional.pad
    audio, whole = torch.tensor(draw("audio", ROWS, SAMPLES)), torch.ones(ROWS)
    words = torch.tensor(transcripts(peer.tokenizer.get_piece_size()))

    def loss() -> Any:
        encoded = peer.encoder(audio, whole)
        decoded, _ = peer.dec(peer.emb(pad(words, (1, 0))), encoded, whole)
        log_probs = peer.seq_lin(decoded).log_softmax(-1)
        sequence = nll_loss(log_probs, pad(words, (0, 1)), whole, label_smoothing=0.1)
        return (
            sequence + ctc_loss(peer.ctc_lin(encoded).log_softmax(-1), words, whole, whole, 0)
        ) / 2

    kind = (
        partial(torch.optim.Adadelta, rho=0.95) if full else partial(torch.optim.AdamW, fused=True)
    )
    return peer_update(peer.asr_model, kind(peer.asr_model.parameters(), 1e-4), loss)


def our_search(folder: Path, beam: int, rows: int) -> sides.Job:
    import jax

    from bestrq_jax.models.primitives import jit
    from bestrq_jax.models.rnn_lm import from_weights
    from bestrq_jax.tasks.asr_options import search_of
    from bestrq_jax.training.other_runs import open_other
    from bestrq_jax.training.saved import open_saved

    saved = open_saved(folder / "asr")
    task = saved.task.adjust({"beam": beam, "lm_weight": 0.5 * (beam > 8)})
    lm, settings = jax.device_put(task.shared(open_other)), search_of(task.config, final=True)
    encoded = 10 * draw("encoded", rows, FRAMES, saved.config.model.dense_width)

    @jit
    def search(weights: Any, lm: Any, encoded: Any, lengths: Any) -> Any:
        return saved.model(weights).search(encoded, lengths, settings, from_weights(lm, "float32"))

    return lambda: np.array(search(saved.weights, lm, encoded, np.full(rows, FRAMES)).scores[:, 0])


def peer_search(folder: Path, beam: int, rows: int) -> sides.Job:
    import torch

    peer = exported(folder / "asr-export")
    searcher, width = peer.decoder, peer.ctc_lin.w.in_features
    searcher.beam_size = beam
    if beam <= 8:
        del searcher.scorer.full_scorers["rnnlm"]
    encoded = torch.tensor(10 * draw("encoded", rows, FRAMES, width))
    return torch.inference_mode()(lambda: searcher(encoded, torch.ones(rows))[2].numpy().ravel())


def agreement(run: Path, data: str, folder: Path) -> None:
    """SpeechBrain takes one utterance at a time, as padding changes its results."""
    import torch
    from speechbrain.inference.ASR import EncoderDecoderASR

    import bestrq_jax
    from bestrq_jax.data.sources import load_corpus
    from bestrq_jax.training.exporting import export_run

    export_run(run, folder, suffixes=[".ckpt"])
    peer, corpus = EncoderDecoderASR.from_hparams(str(folder)), load_corpus(data)
    audio, same = [utterance.read() for utterance in corpus], 0
    found = bestrq_jax.load(run).transcribe(audio, window_seconds=300)
    for utterance, samples, ours in zip(corpus, audio, found, strict=True):
        [theirs], _ = peer.transcribe_batch(torch.tensor(samples)[None], torch.ones(1))
        same += (equal := theirs.split() == ours.split())
        if not equal:
            print(f"{utterance.id}\t{ours}\t{theirs}" + "\tunfinished" * (not ours.finished))
    print(f"{same} of {len(corpus)} transcripts are the same.")


def timings(folder: Path, full: bool, rounds: int) -> None:
    sides.apart(make_runs, folder, full)
    compare, size = partial(sides.compare, rounds=rounds), "full size" if full else "`small`"
    print(sides.HEADER)
    compare(
        f"LM update, template, {SENTENCES} x {SENTENCE_TOKENS} tokens",
        *(partial(side, folder) for side in (our_lm, peer_lm)),
        same=partial(math.isclose, rel_tol=1e-4),
        training=True,
    )
    # The two sides draw different dropout.
    compare(
        f"Recogniser update, {size}, {ROWS} x 3 s",
        partial(our_recogniser, folder),
        partial(peer_recogniser, folder, full),
        same=partial(math.isclose, rel_tol=0.03),
        training=True,
    )
    for beam, rows, scorers in ((8, ROWS, "coverage"), (80, 1 if full else 4, "coverage and LM")):
        compare(
            f"Search, {size}, width {beam}, {scorers}, {rows} x 3 s",
            *(partial(side, folder, beam, rows) for side in (our_search, peer_search)),
            same=partial(np.allclose, atol=1e-3),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--full", action="store_true", help="the template's recogniser, not small")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--run", type=Path, help="a trained recogniser, to compare on --data")
    parser.add_argument("--data", help="a manifest or a folder")
    args = parser.parse_args()
    if bool(args.run) != bool(args.data):
        parser.error("--run and --data go together")
    with tempfile.TemporaryDirectory() as folder:
        if args.run:
            agreement(args.run, args.data, Path(folder))
        else:
            timings(Path(folder), args.full, args.rounds)


if __name__ == "__main__":
    main()
