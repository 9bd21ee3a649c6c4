"""Using a model: through Python once it has compiled, and as a whole command."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile

from benchmarks import inputs, sides
from benchmarks.bench import Bench

# Any duration is drawn at least once, so `small` is one file.
_SECONDS = {"small": 1, "large": 240}
_STREAM_SECONDS, _CHUNK, _LEFT = {"small": (2, 4), "large": (15, 25)}, 8, 16
_SEARCH_FRAMES = {"small": (25, 50), "large": (100, 150)}


def _same_frames(ours: Sequence, theirs: Sequence) -> bool:
    return all(np.allclose(a, b, rtol=0, atol=1e-4) for a, b in zip(ours, theirs, strict=True))


def _same_text(ours: Sequence, theirs: Sequence) -> bool:
    """An untrained model has near ties, of which rounding may decide one in a thousand."""
    from bestrq_jax.decoding.errors import error_rates

    return all(theirs) and error_rates(theirs, map(str, ours))["cer"] <= 1e-3


def _same_labels(ours: Sequence, theirs: Sequence) -> bool:
    pairs = zip(ours, theirs, strict=True)
    return all(a[0] == b[0] and abs(float(a[1]) - b[1]) < 2e-4 for a, b in pairs)


def _same_audio(ours: Sequence, theirs: Sequence) -> bool:
    a, b = np.concatenate(ours), np.concatenate(theirs)
    return a.shape == b.shape and bool(np.linalg.norm(a - b) < 1e-3 * np.linalg.norm(b))


def _cells(printed: str) -> list[list[str]]:
    return [line.split("\t")[1:] for line in sorted(printed.splitlines())]


class Use(NamedTuple):
    method: str
    spec: str
    same: Callable[[Sequence, Sequence], bool]
    from_lines: Callable[[str], list] | None = None
    from_file: Callable[[Path], np.ndarray] | None = None
    """How to read the command's results. It has one of the two."""


_TRANSCRIBE = Use("transcribe", "ctc", _same_text, lambda text: [row[0] for row in _cells(text)])
USES = {
    "embed": Use("embed", "bestrq", _same_frames, from_file=np.load),
    "transcribe": _TRANSCRIBE,
    "transcribe-small": _TRANSCRIBE._replace(spec="ctc:small"),
    "classify": Use("classify", "speaker_id", _same_labels, _cells),
    "enhance": Use("enhance", "enhancement", _same_audio, from_file=lambda f: soundfile.read(f)[0]),
}


def _ours(method: str, folder: Path, paths: Sequence[Path]) -> sides.Job:
    import bestrq_jax

    compute = getattr(bestrq_jax.load(folder / "run", precision="fp32"), method)
    plain = {"transcribe": str, "classify": lambda found: (found.label, found.probability)}
    return lambda: list(map(plain.get(method, np.asarray), compute(paths)))


def _peer(function: str, *arguments: Any) -> sides.Job:
    from benchmarks import peer_inference

    return getattr(peer_inference, function)(*arguments)


def use(name: str, bench: Bench) -> None:
    for size in bench.sizes:
        _use_on(name, bench, size)


def _use_on(name: str, bench: Bench, size: str) -> None:
    method, spec, same, from_lines, from_file = USES[name]
    folder, audio, outs = bench.model(spec), bench.new_folder(), []
    _, given = inputs.write_corpus(audio, bench.rng(method, size), _SECONDS[size], bench.speech)
    task = method, folder, sorted(audio.glob("*.flac"))
    python = bench.time_jobs(partial(_ours, *task), partial(_peer, "job", *task))
    bench.row(f"{name}, Python", given, python, same)

    def ours() -> list[object]:
        outs.append(bench.new_folder())
        return [
            method,
            folder / "run",
            audio,
            "--precision=fp32",
            *["--out", outs[-1]] * bool(from_file),
        ]

    def peer() -> list[object]:
        return ["-m", "benchmarks.peer_inference", method, folder, audio, bench.new_folder()]

    command = sides.time_commands(ours, peer, rounds=max(1, bench.rounds - (size == "large")))
    found = from_lines(command.ours) if from_lines else map(from_file, sorted(outs[-1].iterdir()))
    # The reference is the peer's unbatched pass.
    command = command._replace(ours=list(found), theirs=python.theirs, operations=python.operations)
    bench.row(f"{name}, command", given, command, same)


def _our_stream(folder: Path, audio: np.ndarray) -> sides.Job:
    import bestrq_jax

    model = bestrq_jax.load(folder / "run", precision="fp32")

    def run() -> np.ndarray:
        stream = model.stream(chunk_size=_CHUNK, left_chunks=_LEFT)
        pieces = np.array_split(audio, 10 * len(audio) // inputs.RATE)
        return np.concatenate([*map(stream.push, pieces), stream.finish()])

    return run


def stream(bench: Bench) -> None:
    for size in bench.sizes:
        folder, rng = bench.model("bestrq:streaming"), bench.rng("stream", size)
        seconds = rng.uniform(*_STREAM_SECONDS[size])
        audio = inputs.noisy(rng, inputs.stretch(rng, seconds, bench.speech))
        peer = partial(_peer, "stream", folder, audio, _CHUNK, _LEFT)
        measured = bench.time_jobs(partial(_our_stream, folder, audio), peer)
        bench.row("stream, Python", f"{seconds:.1f} s, chunks of {_CHUNK}", measured, _same_frames)


def _our_search(folder: Path, encoded: np.ndarray, beam: int, with_lm: bool) -> sides.Job:
    import jax

    from bestrq_jax.models.primitives import jit
    from bestrq_jax.models.rnn_lm import from_weights
    from bestrq_jax.tasks.asr_options import search_of
    from bestrq_jax.training.other_runs import open_other
    from bestrq_jax.training.saved import open_saved

    saved = open_saved(folder / "run", precision="fp32")
    task = saved.task.adjust({"beam": beam, "lm_weight": 0.5 * with_lm})
    lm, settings = jax.device_put(task.shared(open_other)), search_of(task.config, final=True)
    lengths = np.full(len(encoded), encoded.shape[1])

    @jit
    def search(weights: Any, lm: Any, encoded: Any, lengths: Any) -> Any:
        return saved.model(weights).search(encoded, lengths, settings, from_weights(lm, "float32"))

    return lambda: np.array(search(saved.weights, lm, encoded, lengths).scores[:, 0])


def search(spec: str, beam: int, bench: Bench) -> None:
    """The template validates at width 8 with coverage, and tests at 80 with the LM too."""
    from bestrq_jax.training.config import read_config

    name, rows = (
        f"search/{spec.replace(':', '-')}-{beam}",
        8 if beam == 8 else 1 + 3 * (":" in spec),
    )
    for size in bench.sizes:
        rng = bench.rng(name, size)
        shape = (
            rows,
            rng.integers(*_SEARCH_FRAMES[size]),
            read_config(spec).config.model.dense_width,
        )
        task = bench.model(spec), rng.standard_normal(shape, np.float32), beam, beam == 80
        measured = bench.time_jobs(partial(_our_search, *task), partial(_peer, "search", *task))
        bench.row(
            name, f"{rows} x {shape[1] / 25:.1f} s", measured, partial(np.allclose, atol=1e-3)
        )


JOBS = {name: partial(use, name) for name in USES} | {"stream": stream}
JOBS |= {
    f"search/{spec.replace(':', '-')}-{beam}": partial(search, spec, beam)
    for spec in ("asr", "asr:small")
    for beam in (8, 80)
}
