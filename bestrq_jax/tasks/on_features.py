"""What the tasks that train on log-mel features share."""

from abc import abstractmethod
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from bestrq_jax.data.corpus import Corpus
from bestrq_jax.tasks import encoders, feature_statistics
from bestrq_jax.tasks.augmenting import Augmenter
from bestrq_jax.tasks.protocol import Corpora, Task


class OnFeatures(Task):
    """Its model's `encoder` has a `normaliser`, unless it overrides `start`."""

    def __init__(self, config: ConfigDict, assets: Path) -> None:
        super().__init__(config, assets)
        self.options = config.model
        self.settle(config)
        self.filterbank = encoders.filterbank_of(config)
        self.augmenter = Augmenter(config)

    @abstractmethod
    def settle(self, config: ConfigDict) -> None:
        """Checks the config, and fills in the values that follow from others."""

    def gather_statistics(self, train: Corpus) -> None:
        feature_statistics.write(self.assets, train, self.filterbank, self.config.data.channel)

    def use(self, corpora: Corpora) -> list[str]:
        self.augmenter.use(corpora)
        return self.augmenter.notes()

    def start(self, model: Any) -> None:
        feature_statistics.install(self.assets, model.encoder.normaliser)

    def room(self, samples: int) -> tuple[int, int]:
        """`encoders.room` for the longest that augmentation can make `samples`."""
        return encoders.room(self.filterbank, self.augmenter.room(samples))
