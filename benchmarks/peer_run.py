"""A whole run on SpeechBrain's own loop, loader and checkpointer. It prints the validation loss.

    python -m benchmarks.peer_run MODEL TRAIN.csv VALID.csv OUT EPOCHS RATE SECONDS

An update holds SECONDS of audio or, with 0, the config's count of rows, of like length.
"""

import sys
from pathlib import Path
from typing import Any

import speechbrain
import torch
from speechbrain.dataio.dataio import read_audio
from speechbrain.dataio.dataset import DynamicItemDataset
from speechbrain.dataio.sampler import DynamicBatchSampler
from speechbrain.utils.checkpoints import Checkpointer
from speechbrain.utils.epoch_loop import EpochCounter

from benchmarks import models, peer_tasks

# Each padded field, and the name of its lengths.
_PADDED = {"audio": "lengths", "clean": "lengths", "tokens": "token_lengths"}


class Brain(speechbrain.Brain):
    def compute_forward(self, batch: Any, stage: Any) -> Any:
        given, batch = {}, batch.to(self.device)
        for key, lengths in _PADDED.items():
            if hasattr(batch, key):
                given[key], given[lengths] = getattr(batch, key)
        return self.hparams.loss(given | {"label": batch.label})

    def compute_objectives(self, loss: Any, batch: Any, stage: Any) -> Any:
        return loss

    def on_fit_batch_end(self, batch: Any, outputs: Any, loss: Any, should_step: bool) -> None:
        if self.optimizer_step == 1:
            print(f"step 1 train: loss {loss.item():.4f},", file=sys.stderr, flush=True)

    def on_stage_end(self, stage: Any, stage_loss: float, epoch: int | None = None) -> None:
        if stage == speechbrain.Stage.VALID:
            print(stage_loss)
            self.checkpointer.save_and_keep_only(meta={"loss": stage_loss}, min_keys=["loss"])


def dataset(folder: Path, manifest: str) -> DynamicItemDataset:
    task = peer_tasks.config_of(folder)["task"]
    data, keys = DynamicItemDataset.from_csv(manifest), ["label"]
    data.add_dynamic_item(models.SPEAKERS.index, "spk_id", "label")
    if ".lm:" not in task:
        data.add_dynamic_item(read_audio, "wav", "audio")
        keys.append("audio")
    if ".enhancement:" in task:
        data.add_dynamic_item(read_audio, "clean_wav", "clean")
        keys.append("clean")
    if any(name in task for name in (".ctc:", ".lm:", ".asr:")):
        from bestrq_jax.data.tokenizer import load_tokenizer

        encode = load_tokenizer(folder / "run" / "assets").encode
        data.add_dynamic_item(lambda text: torch.tensor(encode(text)), "wrd", "tokens")
        keys.append("tokens")
    data.set_output_keys(keys)
    return data


def batching(data: DynamicItemDataset, seconds: float, rows: int | None) -> dict[str, Any]:
    if seconds:
        return {"batch_sampler": DynamicBatchSampler(data, seconds, num_buckets=20)}
    order = sorted(range(len(data)), key=lambda row: data.data[data.data_ids[row]]["duration"])
    # Batch norm refuses a last batch of one row.
    parts = torch.tensor(order).tensor_split(-(-len(order) // rows))
    return {"batch_sampler": [part.tolist() for part in parts]}


def main(
    model: str, train: str, valid: str, out: str, epochs: str, rate: str, seconds: str
) -> None:
    folder, counter = Path(model), EpochCounter(int(epochs))
    (modules, loss), options = peer_tasks.learner(folder), peer_tasks.config_of(folder)["train"]
    brain = Brain(
        {"model": modules},
        lambda parameters: peer_tasks.optimiser_of(folder, parameters, float(rate)),
        {"loss": loss},
        {"device": peer_tasks.DEVICE, "max_grad_norm": options["clip_norm"], "noprogressbar": True},
        Checkpointer(out, {"model": modules, "counter": counter}),
    )
    splits = [dataset(folder, manifest) for manifest in (train, valid)]
    loaders = (batching(data, float(seconds), options["rows_per_update"]) for data in splits)
    brain.fit(counter, *splits, False, *loaders)


if __name__ == "__main__":
    main(*sys.argv[1:])
