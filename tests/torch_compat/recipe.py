"""Checkpoints as SpeechBrain writes them, from its own `Brain` and `Checkpointer`."""

from functools import partial

import speechbrain
import torch
from speechbrain.nnet.schedulers import NoamScheduler
from speechbrain.utils.checkpoints import Checkpointer
from speechbrain.utils.epoch_loop import EpochCounter

from benchmarks.peer import Peer


class _Brain(speechbrain.Brain):
    def compute_forward(self, audio, stage):
        positions = torch.arange(0, 20, 2)
        noise = 0.1 * torch.randn(len(audio), 4 * len(positions), self.hparams.mels)
        return self.hparams.peer.loss(audio, positions, noise)

    def compute_objectives(self, loss, audio, stage):
        return loss

    def on_fit_batch_end(self, audio, outputs, loss, should_step):
        self.hparams.noam(self.optimizer)


def train_in_speechbrain(save, config, updates):
    """Returns the trained peer, its optimiser and the checkpoint's folder."""
    torch.manual_seed(0)
    peer, train, counter = Peer(config.model), config.train, EpochCounter(1)
    if config.model.normalisation == "fixed":
        peer.normalizer(peer.fbank(0.1 * torch.randn(3, 16000)))
    noam = NoamScheduler(train.learning_rate, train.warmup_steps)
    saved = {
        name: peer.get_submodule(name) for name in ("model", "normalizer", "quantizer", "linear")
    }
    checkpointer = Checkpointer(save, saved | {"noam_scheduler": noam, "counter": counter})
    brain = _Brain(
        # The recipe's order, which is also that of the optimiser's parameters.
        modules={
            "CNN": peer.model[0],
            "wrapper": peer.model[1],
            "Quantizer": peer.quantizer,
            "normalize": peer.normalizer,
            "linear": peer.linear,
        },
        opt_class=partial(torch.optim.AdamW, lr=train.learning_rate, betas=train.betas),
        hparams={"peer": peer, "noam": noam, "mels": config.model.mels},
        run_opts={"device": "cpu"},
        checkpointer=checkpointer,
    )
    audio = torch.utils.data.DataLoader(0.1 * torch.randn(updates, 16000))
    brain.fit(counter, audio, progressbar=False)
    folder = checkpointer.save_checkpoint(meta={"valid_loss": torch.tensor(4.0)}).path
    return peer.eval(), brain.optimizer, folder


def assert_same_files(folder, other, names=("model", "linear", "quantizer", "normalizer")):
    def bits(path):
        return {
            key: (value.dtype, value.shape, value.numpy().tobytes())
            if torch.is_tensor(value)
            else value
            for key, value in torch.load(path, weights_only=True).items()
        }

    for name in names:
        ours, theirs = bits(folder / f"{name}.ckpt"), bits(other / f"{name}.ckpt")
        assert [key for key in ours | theirs if ours.get(key) != theirs.get(key)] == []
