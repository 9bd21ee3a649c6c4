"""BEST-RQ pretraining. Without a preset, the values are those of SpeechBrain's recipe."""

from ml_collections import ConfigDict

from bestrq_jax import defaults


def get_config() -> ConfigDict:
    config = defaults.base_config()
    config.task = "bestrq_jax.tasks.pretraining:Pretraining"
    config.data.min_seconds = 2.0
    config.data.max_seconds = 60.0  # Longer audio is split into windows.

    model = config.model
    defaults.add_conformer(model)
    model.codebooks = 1  # Each has a projection and a head of its own.
    model.codes = 8192  # In each codebook.
    model.code_size = 16
    model.kl_weight = 0.0  # Of a term that also rewards the codes near the target.
    model.kl_temperature = 0.05  # Divides the cosines between a frame and the codes.
    model.clean_targets = False  # Takes the targets from the audio before noise and babble.
    model.layer_drop = 0.0  # The probability that an update skips a layer.
    model.mask_share = 0.6  # SpeechBrain's mask_prob of 0.15, times its span of four frames.
    model.mask_span = 1  # In encoder frames.
    model.mask_noise = 0.1  # The deviation of what replaces masked features.
    defaults.add_chunks(model, probability=0.6)
    model.valid_chunk_size = 8
    model.valid_left_chunks = 16

    train = config.train
    train.steps = 300_000
    train.epochs = 3000
    train.seconds_per_update = 6400.0
    train.schedule = "noam"
    train.learning_rate = 8e-4
    train.warmup_steps = 25_000
    train.betas = (0.9, 0.98)
    train.epsilon = 1e-9
    train.weight_decay = 0.01
    train.clip_norm = 10.0
    train.log_every = 500
    train.eval_every = 5000
    return config


PRESETS = {
    "small": {
        **defaults.SMALL_CONFORMER,
        "data.buckets": 5,
        "train.steps": 800,
        "train.seconds_per_update": 64.0,
        "train.learning_rate": 2e-3,
        "train.warmup_steps": 100,
        "train.log_every": 25,
        "train.eval_every": 100,
    },
    "demo": {
        **defaults.DEMO_CONFORMER,
        "data.buckets": 1,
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
    "plus": {
        "model.codebooks": 4,
        "model.codes": 1024,
        "model.positions": "rotary",
        "train.optimiser": "muon",
    },
    "streaming": defaults.CAUSAL_FEATURES,
}
