"""Times embedding and streaming in fp32, with random weights. Each figure has its own process.

    python -m benchmarks.embed PART SPEECH

SPEECH is a folder of 16 kHz FLAC, such as a part of LibriSpeech. PART is one of:

    folder         all of SPEECH, beside the installed SpeechBrain, and whether both agree
    file           the command on one file with a `small` run, start-up included
    stream         the time that each chunk of a stream takes
    stream-memory  a stream's memory over an hour
    long-file      the command's memory on 10 minutes and on an hour, with a `small` run
"""

import argparse
import itertools
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import soundfile

import bestrq_jax
from benchmarks.sides import apart, bestrq, untrained_run
from bestrq_jax.cli.runtime import keep_freed_memory, prepare_process

RATE = 16000
# Sorted by length, up to this much padded audio a batch. 0 is one clip at a time.
PEER_BATCH_SECONDS = (0, 30, 80)


def clips_of(speech: Path) -> list[Path]:
    return sorted(speech.rglob("*.flac"))


def joined(speech: Path) -> np.ndarray:
    """Ten minutes of the folder's audio."""
    clips = [soundfile.read(path, dtype="float32")[0] for path in clips_of(speech)[:100]]
    return np.resize(np.concatenate(clips), 600 * RATE)


def our_second_pass(run: Path, speech: Path, out: Path) -> float:
    prepare_process()
    model = bestrq_jax.load(run, precision="fp32")
    model.embed_to_folder(speech, out)
    began = time.perf_counter()
    model.embed_to_folder(speech, out)
    return time.perf_counter() - began


def peer_pass(
    scratch: Path, speech: Path, batch_seconds: int, launched: float
) -> tuple[float, float]:
    """Seconds since the process was launched, and those of the embedding alone."""
    # The peer gains from our allocator settings too.
    keep_freed_memory()
    import torch

    from benchmarks.peer import Peer

    device = "cuda" if torch.cuda.is_available() else "cpu"
    peer = Peer(json.loads((scratch / "run" / "config.json").read_text())["model"])
    peer.model.load_state_dict(torch.load(scratch / "export" / "model.ckpt"), strict=True)
    peer.to(device).eval()
    out = scratch / f"peer-{batch_seconds}"
    out.mkdir()
    with torch.inference_mode():
        peer.frames(torch.randn(1, RATE, device=device))
        began = time.perf_counter()
        samples = {path: soundfile.info(path).frames for path in clips_of(speech)}
        paths = sorted(samples, key=lambda path: -samples[path])
        while paths:
            rows = max(1, batch_seconds * RATE // samples[paths[0]])
            batch, paths = paths[:rows], paths[rows:]
            waves = [torch.from_numpy(soundfile.read(path, dtype="float32")[0]) for path in batch]
            audio = torch.nn.utils.rnn.pad_sequence(waves, batch_first=True).to(device)
            shares = torch.tensor([len(wave) / audio.shape[1] for wave in waves], device=device)
            frames = peer.frames(audio, shares if len(batch) > 1 else None).cpu().numpy()
            for path, row in zip(batch, frames, strict=True):
                np.save(out / f"{path.stem}.npy", row[: samples[path] // 640 + 1])
    return time.time() - launched, time.perf_counter() - began


def folder(speech: Path, scratch: Path) -> None:
    run, out = scratch / "run", scratch / "out"
    apart(untrained_run, run, "bestrq:")
    bestrq("export", run, "--out", scratch / "export", "--format=torch")
    words = ("embed", run, speech, "--out", out, "--precision=fp32")
    (cold, _, _), (warm, gigabytes, _) = bestrq(*words), bestrq(*words)
    steady = apart(our_second_pass, run, speech, out)
    seconds = sum(soundfile.info(path).duration for path in clips_of(speech))
    print(f"{len(clips_of(speech))} clips, {seconds:.0f} s; our peak is {gigabytes:.1f} GB")
    print("| Side | Whole process, s | Embedding alone, s |\n|---|---|---|")
    print(f"| bestrq embed | {cold:.1f} at first, then {warm:.1f} | {steady:.1f} |", flush=True)
    for batch_seconds in PEER_BATCH_SECONDS:
        whole, alone = apart(peer_pass, scratch, speech, batch_seconds, time.time())
        name = f"batches of {batch_seconds} s" if batch_seconds else "one clip at a time"
        print(
            f"| SpeechBrain, {name}"
            f" | {whole:.1f} ({whole / cold:.2f}x, then {whole / warm:.2f}x)"
            f" | {alone:.1f} ({alone / steady:.2f}x) |",
            flush=True,
        )
    # In a batch, the peer's frames depend on the padding.
    difference = max(
        np.abs(np.load(path) - np.load(scratch / "peer-0" / path.name)).max()
        for path in out.rglob("*.npy")
    )
    print(f"Largest difference from the peer's unbatched frames: {difference:.1e}")
    if not difference < 1e-4:
        sys.exit("The two sides did not compute the same.")


def file(speech: Path, scratch: Path) -> None:
    apart(untrained_run, scratch / "run", "bestrq:small")
    first, second = clips_of(speech)[:2]
    for name, clip in [("first", first), *[("again", first)] * 3, ("another file", second)]:
        seconds, _, _ = bestrq("embed", scratch / "run", clip, "--out", scratch / "out")
        print(f"{name} ({soundfile.info(clip).duration:.1f} s of audio): {seconds:.1f} s")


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


def long_file(speech: Path, scratch: Path) -> None:
    apart(untrained_run, scratch / "run", "bestrq:small")
    audio, path = joined(speech), scratch / "long.flac"
    for minutes in (10, 60):
        with soundfile.SoundFile(path, "w", RATE, 1) as recording:
            for _ in range(minutes // 10):
                recording.write(audio)
        seconds, gigabytes, _ = bestrq("embed", scratch / "run", path, "--out", scratch / "out")
        print(f"{minutes} minutes: {seconds:.0f} s, peak {gigabytes:.2f} GB")


def main() -> None:
    parts = {
        part.__name__.replace("_", "-"): part
        for part in (folder, file, stream, stream_memory, long_file)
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
