"""The keys that every config has, with the values that it keeps unless it sets its own."""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from bestrq_jax.augment_defaults import augment_config


def base_config() -> ConfigDict:
    config = ConfigDict()
    config.task = placeholder(str)  # As "module:Class" or "file.py:Class".
    config.seed = 1000  # Of the first weights, the order of the data, and every draw.
    config.init_from = placeholder(str)  # A run whose best weights to start from.

    config.data = data = ConfigDict()
    data.train = placeholder(str)  # Folders or manifests, separated by commas.
    data.valid = placeholder(str)  # By default, a fixed part of `train`.
    data.test = placeholder(str)  # Scored once, with the best weights, when the run ends.
    data.root = placeholder(str)  # What $data_root means; by default the manifest's folder.
    data.splits = placeholder(str)  # The subfolders of `train` to use, separated by commas.
    data.weights = placeholder(str)  # Each source's share of the audio, as 3,1.
    data.noise = placeholder(str)  # Noise to mix in. Giving it switches augment.noise on.
    data.rir = placeholder(str)  # Room responses. Giving them switches augment.reverb on.
    data.channel = placeholder(int)  # Counted from 0. By default channels are averaged.
    data.min_seconds = 0.0  # Shorter training utterances are left out.
    data.max_seconds = 60.0  # Longer ones are split or, if they have transcripts, left out.
    data.buckets = 12  # At most this many shapes are compiled.
    data.max_bad_share = 0.1  # More unreadable audio than this stops the run.

    config.model = ConfigDict()
    config.augment = augment_config()

    config.train = train = ConfigDict()
    train.steps = 1_000_000_000  # Updates. This or `epochs` ends the run, whichever comes first.
    train.epochs = 10
    train.seconds_per_update = placeholder(float)  # Over all devices. It decides what is learned.
    train.rows_per_update = placeholder(int)  # The same in utterances. Set one of the two.
    train.seconds_per_device = placeholder(float)  # It decides memory. By default, what fits.
    train.precision = "auto"  # Or "bf16", "fp16", "fp32".
    train.optimiser = "adamw"  # Or "muon", or "adadelta", whose rho is the second of `betas`.
    train.learning_rate = 1e-3  # At its peak.
    train.encoder_learning_rate = placeholder(float)  # The encoder's own rate and clipping.
    train.schedule = "constant"  # Or "noam", "linear", "newbob".
    train.warmup_steps = 0  # Over which the rate rises to its peak.
    train.final_share = 0.1  # Of the rate, where "linear" ends.
    train.decay_steps = placeholder(int)  # Over which it falls. By default, epoch by epoch.
    train.anneal_factor = 0.8  # What "newbob" multiplies by when validation stalls.
    train.encoder_anneal_factor = placeholder(float)  # The same for the encoder's rate.
    train.betas = (0.9, 0.999)  # Adam's.
    train.epsilon = 1e-8
    train.weight_decay = 0.0
    train.clip_norm = 5.0  # Of the gradient.
    train.loss_scale = 256.0  # Where the fp16 scale starts. It multiplies the summed loss.
    train.max_skipped = 50  # This many non-finite updates in a row stop the run.
    train.shard = False  # Splits parameters and optimiser state over the devices.
    train.remat = False  # Recomputes each Conformer layer in the backward pass, to save memory.
    train.fused_attention = False  # A Pallas kernel, on a GPU. See docs/tuning.md first.
    train.deterministic = False  # Makes a GPU repeat its results bit for bit, at some cost.
    train.log_every = 100  # In updates, as are the next two.
    train.eval_every = placeholder(int)  # By default, each epoch. Validating also saves.
    train.checkpoint_every = 5000
    train.checkpoint_minutes = 15.0  # The longest time between saves.
    return config


def add_conformer(model: ConfigDict) -> None:
    """The recipe's speech encoder. With `init_from`, all but the dropout are that run's."""
    model.mels = 80
    model.window_ms = 25.0
    model.hop_ms = 10.0
    model.floor = "peak"  # 80 dB below the utterance's "peak", or "fixed" at -80 dB.
    model.normalisation = "utterance"  # Or "fixed", by the statistics of the corpus.
    model.conv_channels = (128, 32)  # Of the front end's two convolutions.
    model.subsampling = 4  # Feature frames to an encoder frame. Or 8.
    model.positions = "relative"  # Transformer-XL's terms. Or "rotary".
    model.layers = 12
    model.width = 576
    model.heads = 8
    model.ffn = 2048  # The width inside a feed-forward block.
    model.kernel = 31  # Of the depthwise convolution, in encoder frames.
    model.dropout = 0.1


def add_chunks(model: ConfigDict, probability: float | None) -> None:
    """Training in chunks, which lets an encoder stream."""
    model.chunk_probability = placeholder(float)
    model.chunk_probability = probability  # That a row trains in chunks.
    model.min_chunk_size = 8  # In encoder frames.
    model.max_chunk_size = 32
    model.left_limit_probability = (
        0.75  # That a chunked row sees only some of the chunks before it.
    )
    model.min_left_chunks = 2
    model.max_left_chunks = 32


SMALL_CONFORMER = {"model.width": 144, "model.heads": 4, "model.layers": 4, "model.ffn": 576}
DEMO_CONFORMER = {
    "model.conv_channels": (32, 32),
    "model.width": 64,
    "model.heads": 2,
    "model.layers": 2,
    "model.ffn": 256,
}
CAUSAL_FEATURES = {"model.floor": "fixed", "model.normalisation": "fixed"}
