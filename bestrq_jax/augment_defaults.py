"""The `augment` section that every task's config shares. docs/augmentation.md describes it."""

from ml_collections import ConfigDict


def augment_config() -> ConfigDict:
    """Everything is off. A pair is a range that includes both ends, and each row draws its own."""
    augment = ConfigDict()
    augment.keep_originals = False  # Trains on each row and on a copy, which doubles the rows.
    augment.probability = 1.0  # That a row is augmented at all.
    augment.pick = False  # A random 1 to all of the operations that are on, in place of all.

    # On the waveform, in this order.
    augment.speed = False
    augment.speeds = (95, 100, 105)  # One of these, in percent. The pitch moves too.
    augment.codec = False
    augment.codecs = ("mulaw", "mp3", "opus")  # One of these.
    augment.reverb = False  # Needs data.rir.
    augment.reverb_seconds = 2.0  # Longer responses are cut.
    augment.babble = False  # Other training utterances.
    augment.babble_snr = (5.0, 15.0)  # In decibels.
    augment.babble_voices = 7
    augment.noise = False  # Needs data.noise.
    augment.noise_snr = (0.0, 15.0)
    augment.drop_freq = False  # Notch filters.
    augment.drop_freq_count = (1, 3)
    augment.drop_freq_start = (0.0, 1.0)  # A notch's lower edge, where 1 is 7.6 kHz.
    augment.drop_freq_width = 0.1
    augment.drop_chunk = False
    augment.drop_chunk_count = (1, 3)
    augment.drop_chunk_samples = (1000, 2000)
    augment.clip = False
    augment.clip_level = (0.1, 0.5)  # As a share of the peak, which is then restored.
    augment.amplitude = False
    augment.amplitude_peak = (0.05, 1.0)
    augment.bit_depth = False
    augment.bit_depths = ("int8", "int16", "float16")  # One of these.

    # On normalised features, in this order.
    augment.time_shift = False
    augment.time_shift_frames = (0, 15)
    augment.freq_shift = False
    augment.freq_shift_bins = (0, 5)
    augment.time_warp = False
    augment.time_warp_frames = 20  # The farthest that the pivot moves.
    augment.freq_warp = False
    augment.freq_warp_bins = 4
    augment.time_drop = False
    augment.time_drop_count = (1, 3)
    augment.time_drop_frames = (5, 14)
    augment.freq_drop = False
    augment.freq_drop_count = (1, 3)
    augment.freq_drop_bins = (1, 4)
    return augment
