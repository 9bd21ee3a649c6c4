"""Times the speaker template's model beside the installed SpeechBrain's, with the same weights.

    python -m benchmarks.speaker [--jobs train,embed,classify] [--audio FOLDER] [--rounds 2]

The peer loads our export. It gets batches where clips are of one length, and otherwise one file at
a time, since padding changes its results. Neither side augments.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import sides

CLASSES = [f"speaker{index:02}" for index in range(28)]
_PEER_BATCH = 8
_PEER_COMMAND = """
import sys, torch
from pathlib import Path
from speechbrain.inference import EncoderClassifier
device = "cuda" if torch.cuda.is_available() else "cpu"
model = EncoderClassifier.from_hparams(sys.argv[1], run_opts={"device": device})
for path in sorted(Path(sys.argv[2]).rglob("*")):
    if path.suffix in (".flac", ".wav"):
        with torch.inference_mode():
            _, score, _, [label] = model.classify_file(str(path))
        print(path, label, score.exp().item(), sep="\\t")
"""


def clips(count: int, seconds: float, seed: int = 0) -> np.ndarray:
    """Noise that swells, each clip at its own pace, so that they differ as utterances do."""
    rng, time = np.random.default_rng(seed), np.arange(round(16000 * seconds)) / 16000
    swell = np.exp(rng.uniform(0.5, 2, (count, 1)) * np.sin(rng.uniform(5, 30, (count, 1)) * time))
    return np.float32(swell * rng.normal(0, 0.02, swell.shape))


def make_model(folder: Path) -> None:
    from bestrq_jax.data.classes import save_classes
    from bestrq_jax.training.exporting import export_run

    plain = {"augment.probability": 0.0, "train.precision": "fp32"}
    sides.untrained_run(folder / "run", "speaker_id", plain, partial(save_classes, names=CLASSES))
    export_run(folder / "run", folder / "export")


def peer(folder: Path) -> tuple:
    import torch
    from speechbrain.inference import EncoderClassifier

    options = {"device": "cuda" if torch.cuda.is_available() else "cpu"}
    torch.backends.cudnn.allow_tf32 = False
    return torch, EncoderClassifier.from_hparams(str(folder / "export"), run_opts=options)


def our_update(folder: Path, audio: np.ndarray) -> sides.Job:
    from bestrq_jax.tasks.speaker_options import keep_updates_whole
    from bestrq_jax.training.saved import open_saved

    saved, (count, samples) = open_saved(folder / "run"), audio.shape
    saved.config.train.rows_per_update = count
    keep_updates_whole(saved.config.train, samples / 16000)
    rows = [
        {"audio": row, "samples": np.array(samples), "label": np.array(index % len(CLASSES))}
        for index, row in enumerate(audio)
    ]
    return sides.our_update(saved.task, rows, samples, saved.weights)


def peer_update(folder: Path, audio: np.ndarray) -> sides.Job:
    torch, model = peer(folder)
    parameters = list(model.mods.train().requires_grad_(True).parameters())
    optimiser = torch.optim.Adam(parameters, 1e-4, fused=True)
    labels = torch.arange(len(audio), device=model.device) % len(CLASSES)

    def update() -> float:
        log_probs = model.mods.classifier(model.encode_batch(torch.from_numpy(audio)))
        loss = torch.nn.functional.nll_loss(log_probs[:, 0], labels)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 5)
        optimiser.step()
        optimiser.zero_grad()
        return loss.item()

    return update


def our_embed(folder: Path, audio: np.ndarray) -> sides.Job:
    import bestrq_jax

    model = bestrq_jax.load(folder / "run", precision="fp32")
    return lambda: np.stack(model.embed(list(audio)))


def peer_embed(folder: Path, audio: np.ndarray) -> sides.Job:
    torch, model = peer(folder)

    @torch.inference_mode()
    def embed() -> np.ndarray:
        batches = torch.from_numpy(audio).split(_PEER_BATCH)
        return torch.cat(list(map(model.encode_batch, batches)))[:, 0].cpu().numpy()

    return embed


def write_files(folder: Path) -> Path:
    import soundfile

    folder.mkdir()
    for index, seconds in enumerate(np.linspace(3, 17, 60)):
        soundfile.write(folder / f"{index:02}.flac", clips(1, seconds, index)[0], 16000)
    return folder


def same_lines(ours: str, theirs: str) -> bool:
    pairs = zip(*(sorted(text.splitlines()) for text in (ours, theirs)), strict=True)
    cells = [(one.split("\t"), other.split("\t")) for one, other in pairs]
    return all(a[:2] == b[:2] and abs(float(a[2]) - float(b[2])) < 2e-4 for a, b in cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--jobs", default="train,embed,classify")
    parser.add_argument("--rows", type=int, default=16, help="in an update")
    parser.add_argument("--seconds", type=float, default=12, help="of each row in an update")
    parser.add_argument("--audio", type=Path, help="to classify; default: 10 minutes of noise")
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        sides.apart(make_model, folder := Path(scratch))
        print(sides.HEADER)
        if "train" in args.jobs:
            audio = clips(args.rows, args.seconds)
            sides.compare(
                f"An update of {args.rows} x {args.seconds:g} s",
                *(partial(side, folder, audio) for side in (our_update, peer_update)),
                same=partial(np.allclose, rtol=2e-3),
                rounds=args.rounds,
                training=True,
            )
        if "embed" in args.jobs:
            sides.compare(
                "`embed`, 48 x 5 s",
                *(partial(side, folder, clips(48, 5)) for side in (our_embed, peer_embed)),
                same=partial(np.allclose, atol=1e-4),
                rounds=args.rounds,
            )
        if "classify" in args.jobs:
            files = (args.audio or write_files(folder / "audio")).resolve()
            sides.compare_commands(
                "`bestrq classify`",
                ["classify", folder / "run", files, "--precision=fp32"],
                ["-c", _PEER_COMMAND, folder / "export", files],
                same=same_lines,
            )


if __name__ == "__main__":
    main()
