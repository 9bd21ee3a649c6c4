"""Our memory on long audio, and a stream's time for a chunk, with random weights. It has no peer.

    python -m benchmarks.long_audio PART SPEECH

SPEECH is a folder of 16 kHz FLAC, such as a part of LibriSpeech. PART is one of:

    stream         the time that each chunk of a stream takes
    stream-memory  a stream's memory over an hour
    embed          the command on 10 minutes and on an hour, with a `small` run
    enhance        the same, with a `demo` run
"""

import argparse
import itertools
import os
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import soundfile

import bestrq_jax
from benchmarks.models import untrained_run
from benchmarks.sides import apart, bestrq

RATE = 16000


def clips_of(speech: Path) -> list[Path]:
    return sorted(speech.rglob("*.flac"))


def joined(speech: Path) -> np.ndarray:
    """Ten minutes of the folder's audio."""
    clips = [soundfile.read(path, dtype="float32")[0] for path in clips_of(speech)[:100]]
    return np.resize(np.concatenate(clips), 600 * RATE)


def time_chunks(run: Path, speech: Path) -> None:
    model, audio = bestrq_jax.load(run, precision="fp32"), joined(speech)
    print("| Chunk size | Delay, ms | A chunk takes, ms (slowest) | Real-time factor |")
    print("|---|---|---|---|")
    for chunk_size in (2, 4, 8, 16, 32):
        stream, times = model.stream(chunk_size=chunk_size, left_chunks=16), []
        # A chunk costs the same however full the stream's memory is.
        for piece in audio[: 26 * chunk_size * 640].reshape(26, -1):
            began = time.perf_counter()
            if len(stream.push(piece)):
                times.append(1000 * (time.perf_counter() - began))
        print(
            f"| {chunk_size} | {1000 * stream.delay:.1f} | {np.mean(times):.0f} ({max(times):.0f})"
            f" | {np.mean(times) / (40 * chunk_size):.2f} |"
        )


def stream(speech: Path, scratch: Path) -> None:
    apart(untrained_run, scratch / "run", "bestrq:streaming")
    apart(time_chunks, scratch / "run", speech)


def watch_memory(run: Path, speech: Path) -> None:
    # Large chunks, to get through the hour quickly.
    stream = bestrq_jax.load(run, precision="fp32").stream(chunk_size=256, left_chunks=1)
    pieces = itertools.cycle(joined(speech).reshape(-1, RATE // 10))
    for minute in range(1, 61):
        for piece in itertools.islice(pieces, 600):
            stream.push(piece)
        if minute == 1 or minute % 10 == 0:
            print(f"minute {minute}: {psutil.Process().memory_info().rss / 1e6:.0f} MB")


def stream_memory(speech: Path, scratch: Path) -> None:
    apart(untrained_run, scratch / "run", "bestrq:streaming")
    apart(watch_memory, scratch / "run", speech)


def long_file(command: str, spec: str, speech: Path, scratch: Path) -> None:
    apart(untrained_run, scratch / "run", spec)
    audio, path = joined(speech), scratch / "long.flac"
    for minutes in (10, 60):
        with soundfile.SoundFile(path, "w", RATE, 1) as recording:
            for _ in range(minutes // 10):
                recording.write(audio)
        seconds, gigabytes, _ = bestrq(
            command, scratch / "run", path, "--out", scratch / str(minutes)
        )
        print(f"{minutes} minutes: {seconds:.0f} s, peak {gigabytes:.2f} GB")


def main() -> None:
    parts = {
        "stream": stream,
        "stream-memory": stream_memory,
        "embed": partial(long_file, "embed", "bestrq:small"),
        "enhance": partial(long_file, "enhance", "enhancement:demo"),
    }
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("part", choices=parts)
    parser.add_argument("speech", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        # An empty cache, so that a first run pays for its compilations.
        os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{scratch}/cache"
        parts[args.part](args.speech, Path(scratch))


if __name__ == "__main__":
    main()
