"""Times every job beside the installed SpeechBrain. docs/benchmarks.md has the method.

python -m benchmarks [JOB...] [--sizes small,large] [--seed N]
"""

import argparse
import sys
import tempfile
import traceback
from fnmatch import filter as matching
from pathlib import Path

from benchmarks import files, inference, updates, whole_runs
from benchmarks.bench import HEADER, Bench

JOBS = updates.JOBS | whole_runs.JOBS | inference.JOBS | files.JOBS
SIZES = ("small", "large")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "jobs", nargs="*", metavar="JOB", help=f"names, or patterns as 'run/*': {', '.join(JOBS)}"
    )
    parser.add_argument("--sizes", type=lambda text: text.split(","), default=SIZES)
    parser.add_argument("--seed", type=int, default=0, help="of the shapes and durations")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=1, help="of a whole run")
    parser.add_argument("--speech", type=Path, help="audio to draw from; default: the sample")
    parser.add_argument(
        "--tuned", action="store_true", help="also time the peer with our allocator settings"
    )
    options = vars(parser.parse_args())
    patterns = options.pop("jobs") or ["*"]
    unknown = [each for each in patterns if not matching(JOBS, each)]
    if unknown := unknown + sorted(set(options["sizes"]) - set(SIZES)):
        parser.error(f"there is no {unknown[0]}")
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch), **options)
        print(HEADER, flush=True)
        for name in dict.fromkeys(name for each in patterns for name in matching(JOBS, each)):
            try:
                JOBS[name](bench)
            except Exception:
                traceback.print_exc()
                bench.failed.append(name)
    if bench.failed:
        sys.exit(f"These failed, or their sides disagreed: {'; '.join(bench.failed)}.")


if __name__ == "__main__":
    main()
