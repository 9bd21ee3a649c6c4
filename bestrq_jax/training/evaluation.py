"""A model's metrics on a corpus, each utterance counted once."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils
from ml_collections import ConfigDict

from bestrq_jax.console import Advance, say
from bestrq_jax.data.corpus import Corpus
from bestrq_jax.data.loader import TALLIED, TALLY, Call, Loader
from bestrq_jax.data.plan import EvaluationPlan
from bestrq_jax.models.weights import Weights
from bestrq_jax.tasks.protocol import Record, Task
from bestrq_jax.training.datasets import check_bad_share
from bestrq_jax.training.memory import layout_of
from bestrq_jax.training.run import write_whole
from bestrq_jax.training.steps import Steps, add_on_host


class Result(NamedTuple):
    scores: dict[str, float]
    records: list[Record]
    """In the order of the corpus."""

    def write_details(self, task: Task, path: Path) -> None:
        if lines := [line for line in map(task.explain, self.records) if line]:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(path, "\n".join(lines) + "\n")
            say(f"Each utterance's result is in {path}.")


class Evaluation:
    def __init__(
        self, corpus: Corpus, steps: Steps, config: ConfigDict, *, final: bool = False
    ) -> None:
        self.corpus, self._steps, self._config = corpus, steps, config
        self.plan = EvaluationPlan(corpus.samples, config.data.buckets, final=final)

    def __call__(self, weights: Weights, advance: Advance | None = None) -> Result:
        steps, config = self._steps, self._config
        layout = layout_of(self.plan, config.train.seconds_per_device, steps.devices)
        loader = Loader(self.corpus, self.plan, steps.task, layout, steps.devices.place)
        shared = jax.device_put(steps.shared(self.plan.final), steps.devices.replicated)
        total, predictions, found = None, None, list[tuple[int, Record]]()
        with loader.calls() as calls:
            for call in calls:
                sums, predictions = steps.evaluate(weights, call.batch, self.plan.final, shared)
                total = add_on_host(total, sums)
                if predictions is not None:
                    found += self._decode(call, predictions)
                if advance:
                    advance(float(sums.tally[TALLIED.index("rows")]))
        assert total is not None
        if predictions is not None and jax.process_count() > 1:
            found = _from_all_processes(found)
        records = [record for _, record in sorted(found, key=lambda pair: pair[0])]
        tally = dict(zip(TALLIED, total.tally, strict=True))
        check_bad_share(tally["bad"], tally["rows"], config.data.max_bad_share, "utterances")
        counts = {"utterances": int(tally["utterances"]), "bad_rows": int(tally["bad"])}
        return Result(steps.task.score(total.metrics, records) | counts, records)

    def _decode(self, call: Call, predictions: Any) -> Iterator[tuple[int, Record]]:
        """The records of this process's rows, each with its place in the corpus."""
        tally, predictions = self._steps.devices.own_rows((call.batch[TALLY], predictions))
        for slot, row in enumerate(call.rows):
            if not tally[slot, TALLIED.index("bad")]:
                utterance = self.corpus[row]
                own = jax.tree.map(lambda array, slot=slot: array[slot], predictions)
                record = self._steps.task.decode(utterance, own, self.plan.final)
                yield row, {"id": utterance.id} | record


def _from_all_processes(own: list) -> list:
    text = json.dumps(own).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
    # A power of two, since each length is compiled.
    padded = np.frombuffer(text.ljust(1 << longest.bit_length()), np.uint8)
    parts = multihost_utils.process_allgather(padded)
    return [item for part in parts for item in json.loads(part.tobytes())]
