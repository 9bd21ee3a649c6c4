"""Audio files for tests."""

import av
import numpy as np
import soundfile


def tones(seconds, rate=16000, seed=0):
    """The same band-limited signal at any rate. It never repeats, so a shift shows."""
    time = np.arange(round(seconds * rate)) / rate
    random = np.random.default_rng(seed)
    waves = [np.sin(2 * np.pi * hertz * time) for hertz in random.uniform(100, 3000, 5)]
    return (0.1 * sum(waves)).astype(np.float32)


def write(path, audio=1.0, rate=16000, **options):
    """`audio` is an array, or a number of seconds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    audio = tones(audio, rate) if np.isscalar(audio) else audio
    codec = {".m4a": "aac", ".webm": "libopus", ".mp3": "libmp3lame"}.get(path.suffix.lower())
    if codec is None:
        format_ = "NIST" if path.suffix == ".sph" else None
        soundfile.write(path, audio, rate, **{"format": format_, **options})
        return path
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, rate=rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(audio[None], format="flt", layout="mono")
        frame.sample_rate, frame.pts = rate, 0
        container.mux(stream.encode(frame) + stream.encode())
    return path


def halve(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    return path


def with_nan(path):
    audio = tones(1)
    audio[9000] = np.nan
    return write(path, audio, subtype="FLOAT")
