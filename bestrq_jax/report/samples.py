"""A run's best model on a sample of its validation data."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from bestrq_jax.audio.reading import SAMPLE_RATE
from bestrq_jax.data.corpus import Corpus, Utterance
from bestrq_jax.data.loader import TALLIED, TALLY, Layout, Loader
from bestrq_jax.data.plan import EvaluationPlan
from bestrq_jax.errors import UserError
from bestrq_jax.inference.evaluation import corpus_for
from bestrq_jax.models.primitives import jit
from bestrq_jax.tasks.protocol import Batch, Record
from bestrq_jax.training import datasets
from bestrq_jax.training.memory import first_try_seconds
from bestrq_jax.training.saved import Saved

_MOST_SECONDS = 1200


class Sample(NamedTuple):
    saved: Saved
    corpus: Corpus
    of: int
    """The utterances that it was drawn from."""

    @classmethod
    def draw(cls, saved: Saved, data: str | None, most: int) -> "Sample":
        config, task = saved.config, saved.task
        if data:
            corpus, _ = corpus_for(task, data)
        elif not config.data.train:
            raise UserError("it has no data of its own.")
        else:
            corpora = datasets.reopen(saved.run, config)
            corpus = corpora["valid"]
            if task.evaluates_with_sounds:
                task.use(corpora)
        order = np.random.default_rng(0).permutation(len(corpus))[:most]
        count = np.searchsorted(np.cumsum(corpus.samples[order]), _MOST_SECONDS * SAMPLE_RATE) + 1
        return cls(saved, corpus.take(np.sort(order[:count])), len(corpus))

    def outputs(self, compute: Callable[[Any, Batch], Any]) -> Iterator[tuple[Utterance, Any]]:
        """Each readable utterance, with its row of what `compute` makes of a model and a batch."""
        saved, plan, read = self.saved, EvaluationPlan(self.corpus.samples, 1), 0
        rows = max(1, int(first_try_seconds(saved.task) * SAMPLE_RATE / plan.buckets[0].longest))
        layout = Layout([min(rows, len(self.corpus))], 1, [0])
        compiled = jit(lambda weights, batch: compute(saved.model(weights), batch))
        with Loader(self.corpus, plan, saved.task, layout).calls() as calls:
            for call in calls:
                result = jax.device_get(compiled(saved.weights, call.batch))
                for slot, row in enumerate(call.rows):
                    if not call.batch[TALLY][slot, TALLIED.index("bad")]:
                        read += 1
                        yield self.corpus[row], jax.tree.map(lambda x, at=slot: x[at], result)
        if not read:
            raise UserError("none of its validation audio can be read.")

    def predictions(self) -> Iterator[tuple[Utterance, Any]]:
        return self.outputs(lambda model, batch: self.saved.task.predict(model, batch, False)[1])

    def records(self) -> list[Record]:
        """As validation makes them."""
        decode = self.saved.task.decode
        return [{"id": row.id} | decode(row, found, False) for row, found in self.predictions()]
