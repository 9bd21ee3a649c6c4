"""BEST-RQ pretraining. Without a preset, the values are those of SpeechBrain's recipe."""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.task = "bestrq_jax.tasks.pretraining:Pretraining"
    config.seed = 1000
    config.init_from = placeholder(str)  # A run whose best weights to start from.

    config.data = data = ConfigDict()
    data.train = placeholder(str)  # Folders or manifests, separated by commas.
    data.valid = placeholder(str)  # By default, a fixed part of `train`.
    data.test = placeholder(str)  # Scored once, with the best weights, when the run ends.
    data.root = placeholder(str)  # What $data_root means; by default the manifest's folder.
    data.splits = placeholder(str)  # The subfolders of `train` to use, separated by commas.
    data.weights = placeholder(str)  # Each source's share of the audio, as 3,1.
    data.channel = placeholder(int)  # Counted from 0. By default channels are averaged.
    data.min_seconds = 2.0
    data.max_seconds = 60.0  # Longer audio is split into windows.
    data.buckets = 12  # At most this many shapes are compiled.
    data.max_bad_share = 0.1  # More unreadable audio than this stops the run.

    config.model = model = ConfigDict()
    model.mels = 80
    model.window_ms = 25.0
    model.hop_ms = 10.0
    model.floor = "peak"  # 80 dB below the utterance's "peak", or "fixed" at -80 dB.
    model.normalisation = "utterance"  # Or "fixed", by the statistics of the corpus.
    model.conv_channels = (128, 32)
    model.layers = 12
    model.width = 576
    model.heads = 8
    model.ffn = 2048
    model.kernel = 31
    model.codes = 8192
    model.code_size = 16
    model.dropout = 0.1
    model.layer_drop = 0.0
    model.mask_share = 0.6  # SpeechBrain's mask_prob of 0.15, times its span of four frames.
    model.mask_noise = 0.1
    model.chunk_probability = 0.6
    model.min_chunk_size = 8  # In encoder frames of 40 ms.
    model.max_chunk_size = 32
    model.left_limit_probability = 0.75
    model.min_left_chunks = 2
    model.max_left_chunks = 32
    model.valid_chunk_size = 8
    model.valid_left_chunks = 16

    config.train = train = ConfigDict()
    train.steps = 300_000
    train.epochs = 3000
    train.seconds_per_update = 6400.0  # Over all devices. It decides what is learned.
    train.seconds_per_device = placeholder(float)  # It decides memory. By default, what fits.
    train.precision = "auto"  # Or "bf16", "fp16", "fp32".
    train.learning_rate = 8e-4
    train.warmup_steps = 25_000
    train.betas = (0.9, 0.98)
    train.epsilon = 1e-9
    train.weight_decay = 0.01
    train.clip_norm = 10.0
    train.loss_scale = 256.0  # Where the fp16 scale starts. It multiplies the summed loss.
    train.max_skipped = 50  # This many non-finite updates in a row stop the run.
    train.shard = False  # Splits parameters and optimiser state over the devices.
    train.remat = False  # Recomputes each layer in the backward pass, to save memory.
    train.deterministic = False  # Makes a GPU repeat its results bit for bit, at some cost.
    train.log_every = 500
    train.eval_every = 5000  # Each validation also saves a checkpoint.
    train.checkpoint_every = 5000
    train.checkpoint_minutes = 15.0
    return config


PRESETS = {
    "small": {
        "data.buckets": 8,
        "model.width": 144,
        "model.heads": 4,
        "model.layers": 4,
        "model.ffn": 576,
        "train.steps": 800,
        "train.seconds_per_update": 64.0,
        "train.learning_rate": 2e-3,
        "train.warmup_steps": 100,
        "train.log_every": 25,
        "train.eval_every": 100,
    },
    "demo": {
        "data.buckets": 1,
        "model.conv_channels": (32, 32),
        "model.width": 64,
        "model.heads": 2,
        "model.layers": 2,
        "model.ffn": 256,
        "model.codes": 512,
        "train.steps": 300,
        "train.seconds_per_update": 24.0,
        "train.learning_rate": 4e-3,
        "train.warmup_steps": 30,
        "train.log_every": 25,
        "train.eval_every": 100,
    },
    "large": {
        "model.width": 1024,
        "model.layers": 24,
        "model.ffn": 4096,
        "train.learning_rate": 5e-4,
        "train.shard": True,
        "train.remat": True,
    },
    "streaming": {"model.floor": "fixed", "model.normalisation": "fixed"},
}
