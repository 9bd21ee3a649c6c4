"""Our model with drawn weights, and what it makes of one utterance."""

import math
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import soundfile

from bestrq_jax.models.conformer import UNLIMITED, Chunks
from bestrq_jax.models.weights import Skeleton
from bestrq_jax.tasks.pretraining import Pretraining
from bestrq_jax.training.checkpoints import Checkpoints, Progress
from bestrq_jax.training.run import Run

TOLERANCE = 1e-4


def speech(shared_data):
    return soundfile.read(shared_data / "formats" / "reference.flac", dtype="float32")[0]


def skeleton_of(config):
    task = Pretraining(config, Path())
    return Skeleton(lambda rngs: task.build_model(rngs, jnp.float32))


def drawn_weights(skeleton):
    """Norms and biases are far from 1 and 0, so that mixing two of them up shows."""
    rng, weights = np.random.default_rng(0), {}
    for name, like in skeleton.shapes.items():
        draw = np.asarray(rng.standard_normal(like.shape, np.float32))
        if name.endswith(("kernel", "projection")):
            weights[name] = draw / math.sqrt(math.prod(like.shape[".layers." in name : -1]))
        else:
            weights[name] = np.asarray(0.2 * draw + name.endswith("scale"), np.float32)
    codebook = weights["quantizer.codebook"]
    codebook /= np.linalg.norm(codebook, axis=1, keepdims=True)
    weights["encoder.normaliser.frames"] = np.array(1000, np.float32)
    weights["encoder.normaliser.mean"] = 20 * weights["encoder.normaliser.mean"] - 25
    weights["encoder.normaliser.std"] = 5 * weights["encoder.normaliser.std"] + 15
    return weights


def save_run(path, config, weights, losses=None):
    """A run that was never trained. The checkpoint of step n has n added to the head's bias."""
    run = Run(path)
    run.claim(config="bestrq", presets=[], command="")
    run.write_config(config)
    checkpoints = Checkpoints(run.checkpoints)
    for step, loss in (losses or {0: None}).items():
        model = weights | {"head.bias": weights["head.bias"] + step}
        checkpoints.save(Progress(step, step, loss), model=model)
    checkpoints.wait()
    return path


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def our_chunks(chunks):
    size, left = chunks or (UNLIMITED, None)
    return Chunks(np.array([size]), np.array([UNLIMITED if left is None else left]))


def our_frames(model, audio, chunks=None):
    """Padded to whole seconds, so that similar lengths share a compilation."""
    padded = np.pad(audio, (0, -len(audio) % 16000))[None]
    encoded, frames = _encode(model, padded, np.array([len(audio)]), chunks and our_chunks(chunks))
    return np.asarray(encoded)[0, : -(-int(frames[0]) // 4)]


@jax.jit
def _encode(model, audio, samples, chunks):
    features, frames = model.encoder.features(audio, samples)
    return model.encoder(features, frames, chunks=chunks), frames


def assert_close(ours, theirs, name=""):
    theirs = theirs.detach().numpy() if hasattr(theirs, "detach") else theirs
    assert np.shape(ours) == theirs.shape, name
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=TOLERANCE, err_msg=name)
