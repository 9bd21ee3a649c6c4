"""What a `hyperparams.yaml` says that tensors cannot: the features, and the kind of Conformer."""

import math
from pathlib import Path
from typing import Any

from bestrq_jax.audio.reading import SAMPLE_RATE
from bestrq_jax.torch_compat.document import Document, Supported
from bestrq_jax.torch_compat.hyperparams import FIXED_FLOOR_POWER

SUPPORTED: Supported = {
    "Fbank": {
        "sample_rate": (SAMPLE_RATE, (SAMPLE_RATE,)),
        "f_min": (0, (0,)),
        "f_max": (None, (None, SAMPLE_RATE / 2)),
        "filter_shape": ("triangular", ("triangular",)),
        "deltas": (False, (False,)),
        "context": (False, (False,)),
    },
    "Filterbank": {"amin": (1e-10, (FIXED_FLOOR_POWER,)), "top_db": (80, (math.inf,))},
    "InputNormalization": {
        "norm_type": ("global", ("sentence", "global")),
        "std_norm": (True, (True,)),
    },
    "ConvolutionFrontEnd": {"activation": ("LeakyReLU", ("LeakyReLU",))},
    "TransformerASR": {
        "conformer_activation": ("Swish", ("GELU",)),
        "causal": (True, (False,)),
    },
}


def read_settings(path: Path) -> dict[str, Any]:
    """Config values by key. Refuses a file that describes a model which ours would not equal."""
    document = Document(path)
    document.require(SUPPORTED)
    settings = document.framing("Fbank")
    if document.builds("Fbank"):
        settings["model.floor"] = "fixed" if document.builds("Filterbank") else "peak"
    if document.builds("InputNormalization"):
        by_sentence = document.get("InputNormalization", "norm_type", "global") == "sentence"
        settings["model.normalisation"] = "utterance" if by_sentence else "fixed"
    if document.builds("TransformerASR"):
        # The tensors alone cannot show that the last layer is missing.
        settings["model.layers"] = int(document.number("TransformerASR", "num_encoder_layers", 6))
    return settings
