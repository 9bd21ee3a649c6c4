"""The error of classification, and the equal error rate of verification."""

import base64
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Bool, Float

from bestrq_jax.tasks.protocol import Record

MOST_VECTORS = 2000
_FEWEST_OF_A_CLASS = 4


def equal_error_rate(
    scores: Float[np.ndarray, " trials"], same: Bool[np.ndarray, " trials"]
) -> dict[str, float]:
    """The `eer`, and the `threshold` above which a score then means the same speaker."""
    if same.all() or not same.any() or not np.isfinite(scores).all():
        return {"eer": np.nan, "threshold": np.nan}
    values = np.unique(scores).astype(np.float64)
    thresholds = np.append((values[:-1] + values[1:]) / 2, values[-1])

    def share_up_to(some: np.ndarray) -> np.ndarray:
        return np.searchsorted(np.sort(some), thresholds, side="right") / len(some)

    missed, accepted = share_up_to(scores[same]), 1 - share_up_to(scores[~same])
    best = np.abs(missed - accepted).argmin()
    return {"eer": float(missed[best] + accepted[best]) / 2, "threshold": float(thresholds[best])}


def unit(vectors: Float[np.ndarray, "*rows size"]) -> Float[np.ndarray, "*rows size"]:
    """Vectors whose products are cosines."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def pack(vector: Float[np.ndarray, " size"]) -> str:
    """A twelfth of the memory of a list, as a record is kept for every utterance."""
    return base64.b64encode(vector.astype("<f2").tobytes()).decode()


def score_records(records: Sequence[Record]) -> dict[str, float]:
    """The error covers the classes that training knew; the EER, pairs of any."""
    utterances = list(_utterances(records))
    wrong = [_guess(each) != each[0]["label"] for each in utterances if each[0]["known"]]
    sample = _sample(utterances)
    vectors = unit(np.stack([_vector(windows) for windows in sample]))
    _, labels = np.unique([windows[0]["label"] for windows in sample], return_inverse=True)
    pairs = np.tri(len(sample), k=-1, dtype=bool)
    return {
        "error": float(np.mean(wrong)) if wrong else np.nan,
        **equal_error_rate((vectors @ vectors.T)[pairs], (labels[:, None] == labels)[pairs]),
        "unknown": len(utterances) - len(wrong),
    }


def _utterances(records: Sequence[Record]) -> Iterator[list[Record]]:
    """The records of each utterance's windows, which are of one length."""
    windows = [records[0]]
    for record in records[1:]:
        if not record["window"] or record["id"] != windows[0]["id"]:
            yield windows
            windows = []
        windows.append(record)
    yield windows


def _guess(windows: list[Record]) -> str:
    votes: Counter[str] = Counter()
    for window in windows:
        votes.update(window["likeliest"])
    return votes.most_common(1)[0][0]


def _vector(windows: list[Record]) -> Float[np.ndarray, " size"]:
    vectors = [np.frombuffer(base64.b64decode(window["vector"]), "<f2") for window in windows]
    return np.array(vectors, np.float32).mean(0)


def _sample(utterances: list[list[Record]]) -> list[list[Record]]:
    """All, or a fixed choice that keeps several of a class together so that there are targets."""
    if len(utterances) <= MOST_VECTORS:
        return utterances
    by_class = defaultdict(list)
    for index in np.random.default_rng(0).permutation(len(utterances)):
        by_class[utterances[index][0]["label"]].append(utterances[index])
    each = max(_FEWEST_OF_A_CLASS, MOST_VECTORS // len(by_class))
    return [windows for members in by_class.values() for windows in members[:each]][:MOST_VECTORS]
