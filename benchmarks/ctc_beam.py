"""Times CTC beam search beside SpeechBrain's `CTCBeamSearcher`, at the recipe's settings.

    python -m benchmarks.ctc_beam
    python -m benchmarks.ctc_beam --log-probs FILE.npz --tokenizer RUN [--ngram FILE.arpa]

The first makes seeded posteriors for the sample corpus's transcripts, and a trigram model of
them. In the second, FILE.npz holds one array of (frames, tokens) log-probabilities an utterance.
Both searchers use one core, and the time is the process's CPU time, without loading a model.
"""

import argparse
import csv
import logging
import math
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

import bestrq_jax.data
from bestrq_jax.data.tokenizer import Tokenizer, characters, load_tokenizer, train_sentencepiece
from bestrq_jax.decoding.ctc_beam import BeamSearch

Decoder = Callable[[np.ndarray], str]
Case = tuple[str, Tokenizer, list[np.ndarray], Path | None]

# How far the right token's logit stands above the others, in deviations of their noise.
MARGINS = {"confident": 6.5, "middling": 4.8, "uncertain": 3.6}
NOISE = 2.5
DISCOUNT = 0.5


def sample_texts() -> list[str]:
    with (Path(bestrq_jax.data.__file__).parent / "sample" / "speech.csv").open() as file:
        return [row["wrd"] for row in csv.DictReader(file)]


def posteriors(tokens: Sequence[int], size: int, margin: float, seed: int) -> np.ndarray:
    """Holds each token for a frame or two, with a blank or two after it, under noise."""
    rng = np.random.default_rng(seed)
    path = [held for token in tokens for held in (token, 0)]
    path = np.repeat(path, rng.choice([1, 2], len(path), p=[0.8, 0.2]))
    logits = rng.normal(size=(len(path), size))
    logits[np.arange(len(path)), path] += margin
    logits *= NOISE
    return (logits - np.logaddexp.reduce(logits, 1, keepdims=True)).astype(np.float32)


def write_arpa(texts: Iterable[str], path: Path, order: int = 3) -> Path:
    """Writes an n-gram model of `texts`, with interpolated absolute discounting."""
    counts: Counter[tuple[str, ...]] = Counter({("<unk>",): 1})
    for text in texts:
        words = ("<s>", *text.split(), "</s>")
        for n in range(1, order + 1):
            counts.update(words[start : start + n] for start in range(len(words) - n + 1))
    totals, followers = Counter(), Counter()
    for gram, count in counts.items():
        totals[gram[:-1]] += count
        followers[gram[:-1]] += 1
    backoff = {context: DISCOUNT * followers[context] / totals[context] for context in totals}

    def probability(gram: tuple[str, ...]) -> float:
        lower = probability(gram[1:]) if gram[1:] else 1 / followers[()]
        return (counts[gram] - DISCOUNT) / totals[gram[:-1]] + backoff[gram[:-1]] * lower

    header, body = "\\data\\\n", ""
    for n in range(1, order + 1):
        grams = [gram for gram in counts if len(gram) == n]
        header += f"ngram {n}={len(grams)}\n"
        body += f"\n\\{n}-grams:\n"
        for gram in grams:
            weight = f"\t{math.log10(backoff.get(gram, 1)):.6f}" if n < order else ""
            body += f"{math.log10(probability(gram)):.6f}\t{' '.join(gram)}{weight}\n"
    path.write_text(f"{header}{body}\n\\end\\\n", encoding="utf-8")
    return path


def ours(tokenizer: Tokenizer, ngram: Path | None) -> Decoder:
    searcher = BeamSearch(tokenizer, ngram=ngram)
    return lambda log_probs: tokenizer.decode(searcher.search(log_probs, 1)[0].tokens)


def speechbrains(tokenizer: Tokenizer, ngram: Path | None) -> Decoder:
    import torch
    from speechbrain.decoders.ctc import CTCBeamSearcher

    searcher = CTCBeamSearcher(
        blank_index=0,
        vocab_list=tokenizer.pieces,
        beam_size=200,
        beam_prune_logp=-10.0,
        token_prune_min_logp=-5.0,
        prune_history=True,
        kenlm_model_path=ngram and str(ngram),
        alpha=0.8,
        beta=1.2,
    )
    return lambda log_probs: searcher(torch.from_numpy(log_probs)[None])[0][0].text


def synthetic(scratch: Path, utterances: int) -> Iterator[Case]:
    texts = sample_texts()
    # Half of the utterances are new to the n-gram model, and hold words that it lacks.
    ngram = write_arpa(texts[utterances // 2 :], scratch / "sample.arpa")
    pieces = train_sentencepiece(texts, size=200, kind="unigram")
    for name, tokenizer in (("characters", characters(texts)), ("200 pieces", pieces)):
        for certainty, margin in MARGINS.items():
            arrays = [
                posteriors(tokenizer.encode(text), tokenizer.size, margin, seed)
                for seed, text in enumerate(texts[:utterances])
            ]
            yield f"{name}, {certainty}", tokenizer, arrays, ngram


def compare(name: str, tokenizer: Tokenizer, arrays: list, ngram: Path | None, rounds: int) -> int:
    """Prints a row with each searcher's best round, and counts the texts that differ."""
    seconds, texts = [math.inf, math.inf], [[], []]
    for _ in range(rounds):
        for side, build in enumerate((speechbrains, ours)):
            # A fresh searcher each round, so that no cache has seen these utterances.
            decode = build(tokenizer, ngram)
            began = time.process_time()
            texts[side] = [decode(log_probs) for log_probs in arrays]
            seconds[side] = min(seconds[side], time.process_time() - began)
    same = sum(left == right for left, right in zip(*texts, strict=True))
    peer, own = (1e6 * spent / sum(map(len, arrays)) for spent in seconds)
    print(
        f"| {name} | {'yes' if ngram else 'no'} | {peer:,.0f} | {own:,.1f} | {peer / own:.1f}x"
        f" | {same} of {len(arrays)} |",
        flush=True,
    )
    return len(arrays) - same


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--log-probs", type=Path)
    parser.add_argument("--tokenizer", type=Path)
    parser.add_argument("--ngram", type=Path, help="uncompressed, with a name ending in .arpa")
    parser.add_argument("--utterances", type=int, default=8, help="synthetic ones, up to 70")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if bool(args.log_probs) != bool(args.tokenizer) or (args.ngram and not args.log_probs):
        parser.error("--log-probs and --tokenizer go together, and --ngram needs both")
    logging.disable(logging.WARNING)
    print("| Posteriors | N-gram | SpeechBrain, µs a frame | Ours | Speed-up | Same text |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        cases: Iterable[Case] = synthetic(Path(scratch), args.utterances)
        if args.log_probs:
            arrays = [array.astype(np.float32) for array in np.load(args.log_probs).values()]
            cases = [(args.log_probs.stem, load_tokenizer(args.tokenizer), arrays, args.ngram)]
        differing = sum(
            compare(name, tokenizer, arrays, model, args.rounds)
            for name, tokenizer, arrays, ngram in cases
            for model in dict.fromkeys((None, ngram))
        )
    if differing:
        raise SystemExit(f"{differing} transcripts differ")


if __name__ == "__main__":
    main()
