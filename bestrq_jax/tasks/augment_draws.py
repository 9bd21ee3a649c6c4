"""The random values that each augmentation takes for one row, and the checks on their ranges."""

import numpy as np
from ml_collections import ConfigDict

from bestrq_jax.audio.augment_host import CODECS, notch_taps
from bestrq_jax.audio.augment_waveforms import LEVELS
from bestrq_jax.audio.reading import SAMPLE_RATE
from bestrq_jax.data.corpus import Utterance
from bestrq_jax.tasks import checks
from bestrq_jax.tasks.augment_sources import Source

Draws = tuple[np.ndarray, ...]

_MOST_SPANS = 100


def draw(
    name: str,
    options: ConfigDict,
    rng: np.random.Generator,
    samples: int,
    source: Source | None = None,
    utterance: Utterance | None = None,
) -> Draws | None:
    """What the operation takes after the row and its length. None if its source gave nothing."""
    if name == "reverb":
        assert source is not None
        response = source.response(rng, _response_taps(options))
        return None if response is None else (response,)
    if name in ("babble", "noise"):
        assert source is not None
        snr = np.array(rng.uniform(*options[f"{name}_snr"]), np.float32)
        voices = options.babble_voices if name == "babble" else 1
        drawn = (source.stretch(rng, samples, utterance) for _ in range(voices))
        found = [stretch for stretch in drawn if stretch is not None]
        return (sum(found[1:], found[0]), snr) if found else None
    return _numbers(name, options, rng, samples)


def blank_draws(name: str, options: ConfigDict, room: int) -> Draws:
    if name == "reverb":
        return (np.zeros(_response_taps(options), np.float32),)
    if name in ("babble", "noise"):
        return np.zeros(room, np.float32), np.zeros((), np.float32)
    return tuple(map(np.zeros_like, _numbers(name, options, np.random.default_rng(0), room)))


def _numbers(name: str, options: ConfigDict, rng: np.random.Generator, samples: int) -> Draws:
    def whole(bounds: tuple[int, int], size: int | tuple[()] = ()) -> np.ndarray:
        return rng.integers(bounds[0], bounds[1], size, np.int32, endpoint=True)

    def spans(sizes: tuple[int, int]) -> np.ndarray:
        counts = options[f"{name}_count"]
        return whole(sizes, counts[1]) * (np.arange(counts[1]) < whole(counts))

    # Only the device knows the features' size, so it takes a place modulo the choices.
    anywhere = (0, 2**31 - 1)
    unit = "frames" if name.startswith("time_") else "bins"
    match name:
        case "drop_freq":
            low, high = options.drop_freq_start
            starts = rng.uniform(low, high, int(whole(options.drop_freq_count)))
            return (notch_taps(starts, options.drop_freq_width),)
        case "drop_chunk":
            sizes = spans(options.drop_chunk_samples)
            return rng.integers(np.maximum(samples - sizes, 0) + 1).astype(np.int32), sizes
        case "clip":
            return (np.array(rng.uniform(*options.clip_level), np.float32),)
        case "amplitude":
            return (np.array(rng.uniform(*options.amplitude_peak), np.float32),)
        case "bit_depth":
            return (np.array(LEVELS[rng.choice(options.bit_depths)], np.int32),)
        case "time_shift" | "freq_shift":
            return (whole(options[f"{name}_{unit}"]),)
        case "time_warp" | "freq_warp":
            window = options[f"{name}_{unit}"]
            return np.array(window, np.int32), whole(anywhere), whole((1 - window, window))
        case "time_drop" | "freq_drop":
            sizes = spans(options[f"{name}_{unit}"])
            return whole(anywhere, len(sizes)), sizes
    raise ValueError(name)


def _response_taps(options: ConfigDict) -> int:
    return round(options.reverb_seconds * SAMPLE_RATE)


def check_options(config: ConfigDict) -> None:
    def require(rule: checks.Rule, names: str) -> None:
        checks.require(config, rule, "augment", names)

    require(checks.SHARE, "probability")
    require(_some(_whole(50, 200)), "speeds")
    require(_some(checks.one_of(*CODECS)), "codecs")
    require(_some(checks.one_of(*LEVELS)), "bit_depths")
    require(_number(0.1, 10), "reverb_seconds")
    require(_whole(1, 100), "babble_voices")
    require(_range(_number(-100, 100)), "babble_snr noise_snr")
    require(_range(checks.SHARE), "drop_freq_start")
    fraction = checks.Rule("above 0 and at most 1", lambda value: 0 < value <= 1)
    require(fraction, "drop_freq_width")
    require(_range(fraction), "clip_level")
    require(_range(checks.POSITIVE), "amplitude_peak")
    require(_range(_whole(0, _MOST_SPANS)), "drop_freq_count drop_chunk_count")
    require(_range(_whole(0, _MOST_SPANS)), "time_drop_count freq_drop_count")
    require(_range(_whole(0, 10**6)), "drop_chunk_samples time_drop_frames freq_drop_bins")
    require(_range(_whole(-(10**6), 10**6)), "time_shift_frames freq_shift_bins")
    require(_whole(1, 10**6), "time_warp_frames freq_warp_bins")


def _number(low: float, high: float) -> checks.Rule:
    return checks.Rule(f"from {low:,} to {high:,}", lambda value: low <= value <= high)


def _whole(low: int, high: int) -> checks.Rule:
    return checks.Rule(
        f"a whole number from {low:,} to {high:,}",
        lambda value: isinstance(value, int) and low <= value <= high,
    )


def _some(rule: checks.Rule) -> checks.Rule:
    return checks.Rule(
        f"one or more values, each {rule.wanted}",
        lambda values: len(values) > 0 and all(map(rule.holds, values)),
    )


def _range(rule: checks.Rule) -> checks.Rule:
    pair = checks.pair_of(rule)
    return checks.Rule(
        f"{pair.wanted}, the lower first", lambda ends: pair.holds(ends) and ends[0] <= ends[1]
    )
