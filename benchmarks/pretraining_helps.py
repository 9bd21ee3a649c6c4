"""Whether pretraining helps: fine-tuning against training from scratch, and the transcript probe.

    python -m benchmarks.pretraining_helps PRETRAINED_RUN AN4 --workdir DIR [--steps N]

AN4 is a folder with train.csv, valid.csv and test.csv. Both arms take the same updates. The seeds
are those of fine-tuning, of the probe and of its random encoder. The same command resumes.
"""

import argparse
import csv
import json
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

from benchmarks.ablation import spread
from benchmarks.sides import bestrq

SHARES = {"all": 1, "a quarter": 4}
ARMS = ("pretrained", "scratch")
KINDS = ("pretrained", "random", "filterbank")


def every_nth(args: argparse.Namespace, nth: int) -> Path:
    with (args.data / "train.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    with (path := args.workdir / f"train-{nth}.csv").open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows[::nth]])
    return path


def fine_tune(args: argparse.Namespace, manifest: Path, arm: str, seed: int) -> dict:
    run = args.workdir / f"{manifest.stem}-{arm}-{seed}"
    values = {f"data.{split}": args.data / f"{split}.csv" for split in ("valid", "test")}
    values |= {"data.train": manifest, "data.root": args.data, "seed": seed}
    values |= dict.fromkeys(("train.steps", "train.decay_steps", "train.eval_every"), args.steps)
    values["train.warmup_steps"] = args.steps // 8
    values |= {"init_from": args.run} if arm == "pretrained" else {}
    flags = [f"--config.{key}={value}" for key, value in values.items()]
    bestrq("train", "--config=ctc:small", f"--workdir={run}", *flags, *args.overrides)
    return json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])


def probe(args: argparse.Namespace, seed: int) -> dict:
    if not (path := args.workdir / f"probe-{seed}.json").exists():
        data = ("--train", args.data / "train.csv", "--test", args.data / "test.csv")
        path.write_text(bestrq("probe", args.run, *data, "--target=wrd", "--seed", seed).result)
    return json.loads(path.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("run", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--workdir", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--workers", type=int, default=2, help="runs at a time")
    args, overrides = parser.parse_known_args()
    args.overrides, seeds = overrides, range(args.seeds)
    args.workdir.mkdir(parents=True, exist_ok=True)
    manifests = {share: every_nth(args, nth) for share, nth in SHARES.items()}
    with ThreadPoolExecutor(args.workers) as pool:
        tests = {
            (share, arm, seed): pool.submit(fine_tune, args, manifests[share], arm, seed)
            for seed, share, arm in product(seeds, SHARES, ARMS)
        }
        probes = list(pool.map(lambda seed: probe(args, seed), seeds))
    print("| Transcripts | Start | WER, mean (range) | CER |\n|---|---|---|---|")
    for share, arm in product(SHARES, ARMS):
        found = [tests[share, arm, seed].result() for seed in seeds]
        rates = (spread([each[name] for each in found]) for name in ("wer", "cer"))
        print(f"| {share} | {arm} | {' | '.join(rates)} |")
    print("\n| Probe's features | CER, mean (range) |\n|---|---|")
    for kind in KINDS:
        print(f"| {kind} | {spread([each[kind] for each in probes])} |")


if __name__ == "__main__":
    main()
