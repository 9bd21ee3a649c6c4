"""The speaker task's config: its checks, the values that follow from others, the model's sizes."""

from typing import Any

import jax
from ml_collections import ConfigDict

from bestrq_jax.errors import UserError
from bestrq_jax.tasks import checks, encoders

_SIZES = ("tdnn_channels", "tdnn_channels_out", "tdnn_kernels", "tdnn_dilations", "emb_dim")
ENCODER_KEYS = ("model.encoder", *encoders.KEYS)
KEYS = (*ENCODER_KEYS, *(f"model.{key}" for key in _SIZES))

_ENCODER_SHARE_OF_RATE = 0.1
_FEW_ROWS = 8


def settle(config: ConfigDict) -> None:
    """Checks the config, and gives an encoder that trains a rate of its own."""

    def require(rule: checks.Rule, names: str) -> None:
        checks.require(config, rule, "model", names)

    model, train = config.model, config.train
    require(checks.one_of("xvector", "conformer"), "encoder")
    require(checks.one_of(*encoders.FROZEN), "freeze")
    require(checks.POSITIVE, "mels tdnn_channels tdnn_channels_out emb_dim")
    odd = checks.Rule("odd numbers", lambda taps: all(n > 0 and n % 2 for n in taps))
    require(odd, "tdnn_kernels")
    layers = len(model.tdnn_kernels)
    wanted = f"{layers} numbers above 0, one for each of model.tdnn_kernels"
    require(checks.Rule(wanted, lambda by: len(by) == layers and min(by) > 0), "tdnn_dilations")
    checks.require(config, checks.CROP, "data", "crop_seconds")
    several = checks.Rule("2 or more, for batch norm", lambda rows: rows > 1)
    checks.require(config, several, "train", "rows_per_update")
    if model.encoder == "xvector":
        require(checks.ONE_OR_MORE, "window_ms hop_ms")
        require(checks.Rule("peak, for an x-vector", "peak".__eq__), "floor")
        require(checks.Rule("mean, for an x-vector", "mean".__eq__), "normalisation")
        return
    if not config.init_from:
        raise UserError("model.encoder is conformer. Give init_from a pretraining run, or drop it.")
    encoders.check(config)
    if model.freeze != "encoder" and train.encoder_learning_rate is None:
        train.encoder_learning_rate = _ENCODER_SHARE_OF_RATE * train.learning_rate


def of_model(config: ConfigDict) -> dict[str, Any]:
    """The `encoder` and `xvector` of `SpeakerModel`. A Conformer leaves only the last layer."""
    model, conformer = config.model, config.model.encoder == "conformer"
    inner = [model.tdnn_channels] * (len(model.tdnn_kernels) - 1)
    layers = {
        "channels": [*inner, model.tdnn_channels_out],
        "kernels": model.tdnn_kernels,
        "dilations": model.tdnn_dilations,
    }
    xvector = {name: sizes[-1:] if conformer else sizes for name, sizes in layers.items()}
    return {
        "encoder": encoders.options_of(config) if conformer else None,
        "xvector": xvector | {"size": model.emb_dim},
    }


def keep_updates_whole(train: ConfigDict, longest_seconds: float) -> list[str]:
    """Batch norm spans one call, so by default an update is one. Returns lines for the user."""
    # Buckets round lengths up, and one's longest row may be twice its mean.
    row = longest_seconds + 0.1
    whole = train.rows_per_update * row if train.rows_per_update else 2 * train.seconds_per_update
    if train.seconds_per_device is None:
        train.seconds_per_device = whole / jax.device_count() + row
    rows = max(1, int(train.seconds_per_device / row)) * jax.device_count()
    if rows >= _FEW_ROWS or rows * row >= whole:
        return []
    return [
        f"train.seconds_per_device leaves batch norm as few as {rows} utterances at a time, from"
        " which it learns badly. To save memory, set data.crop_seconds instead."
    ]
