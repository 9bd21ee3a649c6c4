"""A model's metrics on a corpus, each utterance counted once."""

from ml_collections import ConfigDict

from bestrq_jax.console import Advance
from bestrq_jax.data.corpus import Corpus
from bestrq_jax.data.loader import TALLIED, Loader
from bestrq_jax.data.plan import EvaluationPlan
from bestrq_jax.models.weights import Weights
from bestrq_jax.training.datasets import check_bad_share
from bestrq_jax.training.memory import layout_of
from bestrq_jax.training.steps import Steps, add_on_host


class Evaluation:
    def __init__(self, corpus: Corpus, steps: Steps, config: ConfigDict) -> None:
        self.corpus, self._steps, self._config = corpus, steps, config
        self.plan = EvaluationPlan(corpus.samples, config.data.buckets)

    def __call__(self, weights: Weights, advance: Advance | None = None) -> dict[str, float]:
        steps, config = self._steps, self._config
        layout = layout_of(self.plan, config.train.seconds_per_device, steps.devices)
        loader = Loader(self.corpus, self.plan, steps.task, layout, steps.devices.place)
        total = None
        with loader.calls() as calls:
            for call in calls:
                sums = steps.evaluate(weights, call.batch)
                total = add_on_host(total, sums)
                if advance:
                    advance(float(sums.tally[TALLIED.index("rows")]))
        assert total is not None
        tally = dict(zip(TALLIED, total.tally, strict=True))
        check_bad_share(tally["bad"], tally["rows"], config.data.max_bad_share, "utterances")
        counts = {"utterances": int(tally["utterances"]), "bad_rows": int(tally["bad"])}
        return steps.task.score(total.metrics) | counts
