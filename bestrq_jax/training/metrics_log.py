"""Where a run's numbers go: `metrics.jsonl`, TensorBoard and the terminal."""

import json
import math
import os
import time
from collections.abc import Mapping
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from bestrq_jax.console import say, warn
from bestrq_jax.training.run import Run, write_whole

_QUIET_AT_ZERO = ("skipped", "bad_rows", "unfinished")
_NOT_SHOWN = ("utterances", "audio_seconds", "sentences", "tokens")


def read_metrics(run: Run) -> list[dict[str, Any]]:
    """All whole lines. A kill or a full disk can cut the last one short."""
    if not run.metrics_file.exists():
        return []
    lines = []
    for number, line in enumerate(run.metrics_file.read_bytes().split(b"\n")[:-1], 1):
        try:
            lines.append(json.loads(line))
        except ValueError:
            warn(f"line {number} of {run.metrics_file} is damaged, and is left out.")
    return lines


def without_nan(values: Mapping[str, float]) -> dict[str, float | None]:
    """JSON has no NaN or infinity."""
    return {name: value if math.isfinite(value) else None for name, value in values.items()}


class MetricsLog:
    def __init__(self, run: Run, step: int) -> None:
        """Goes on after `step`. Later lines, of work that no checkpoint kept, are dropped."""
        self._run = run
        kept = [line for line in read_metrics(run) if line["step"] <= step]
        # A test describes the run's end, and this run is going on.
        lines = (json.dumps(line) + "\n" for line in kept if line["split"] != "test")
        write_whole(run.metrics_file, "".join(lines))
        run.tensorboard.mkdir(exist_ok=True)
        self._events = run.tensorboard / f"events.out.tfevents.{time.time_ns()}"
        self._event(file_version="brain.Event:2")
        self._event(step=step + 1, session_log=SessionLog(status=SessionLog.START))

    def write(self, step: int, split: str, values: Mapping[str, float]) -> None:
        with self._run.metrics_file.open("a") as file:
            file.write(json.dumps({"step": step, "split": split, **without_nan(values)}) + "\n")
            # On the disk before the checkpoint that follows it, after which it is never redone.
            file.flush()
            os.fsync(file.fileno())
        scalars = [Summary.Value(tag=f"{split}/{k}", simple_value=v) for k, v in values.items()]
        self._event(step=step, summary=Summary(value=scalars))
        shown = [
            f"{name} {value:,.0f}" if abs(value) >= 1000 else f"{name} {value:.4g}"
            for name, value in values.items()
            if name not in _NOT_SHOWN and (value or name not in _QUIET_AT_ZERO)
        ]
        say(f"step {step:,} {split}: {', '.join(shown)}")

    def _event(self, **fields: Any) -> None:
        with self._events.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())
