import socket
import subprocess
import sys
import tracemalloc

import av
import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from bestrq_jax.audio.reading import (
    BadAudio,
    model_samples,
    probe,
    read_audio,
    read_blocks,
    to_model_audio,
)
from bestrq_jax.errors import UserError
from tests.audio.sounds import halve, tones, with_nan, write

ENCODINGS = [
    ("flac", 16000),
    ("wav", 44100),
    ("ogg", 22050),
    ("mp3", 44100),
    ("mp3", 8000),
    ("m4a", 44100),
    ("webm", 48000),
]


def test_every_encoding_reads_as_the_reference(shared_data):
    reference = read_audio(shared_data / "formats/reference.flac")
    paths = [path for path in (shared_data / "formats").iterdir() if path.suffix != ".txt"]
    assert len(paths) == 22
    for path in paths:
        audio = read_audio(path)
        assert audio.dtype == np.float32
        assert abs(len(audio) - len(reference)) <= 0.03 * 16000, path
        assert model_samples(*probe(path)[:2]) == len(audio), path
        assert np.corrcoef(audio[: len(reference)], reference)[0, 1] > 0.97, path


@pytest.mark.parametrize("rate", [8000, 11025, 16000, 44100, 48000])
def test_any_rate_gives_the_same_samples(tmp_path, rate):
    audio = read_audio(write(tmp_path / "a.wav", 2, rate))
    assert len(audio) == 32000
    np.testing.assert_allclose(audio[200:-200], tones(2)[200:-200], atol=2e-3)


def test_channels_are_averaged_or_chosen(tmp_path):
    x = tones(1)
    path = write(tmp_path / "call.wav", np.stack([x, x / 2], axis=1), subtype="FLOAT")
    np.testing.assert_allclose(read_audio(path), 0.75 * x, atol=1e-7)
    np.testing.assert_array_equal(read_audio(path, channel=1), x / 2)
    for channel in (2, -1):
        with pytest.raises(BadAudio, match=f"call.wav: has no channel {channel}"):
            read_audio(path, channel=channel)


@pytest.fixture(scope="module", params=ENCODINGS, ids=str)
def recording(request, tmp_path_factory):
    suffix, rate = request.param
    path = write(tmp_path_factory.mktemp("audio") / f"a.{suffix}", 13, rate)
    return path, read_audio(path)


def test_the_probed_length_is_the_decoded_length(recording):
    path, whole = recording
    assert model_samples(*probe(path)[:2]) == len(whole)


@settings(max_examples=12, deadline=None, derandomize=True)
@given(start=st.integers(0, 12 * 16000), samples=st.integers(800, 16000))
def test_a_segment_is_that_part_of_the_whole(recording, start, samples):
    path, whole = recording
    segment = read_audio(path, start=start, samples=samples)
    # AAC and Opus fill some bands with noise that depends on where decoding began.
    tolerance = 0.02 if path.suffix in (".m4a", ".webm") else 1e-5
    np.testing.assert_allclose(segment, whole[start : start + samples], atol=tolerance)


def test_blocks_take_a_fraction_of_the_recordings_memory(tmp_path):
    path = write(tmp_path / "long.flac", np.zeros(1200 * 8000, np.int16), 8000)
    tracemalloc.start()
    samples = sum(map(len, read_blocks(path)))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert samples == 1200 * 16000
    assert peak < samples  # A quarter of its bytes.


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((f"a.{end}", {}) for end in ("flac", "wav", "aiff", "sph", "ogg", "mp3", "m4a", "webm")),
        ("a.wav", {"format": "RF64"}),
        ("a.wav", {"endian": "BIG"}),
        ("a.m4a", {"movflags": "faststart"}),
    ],
)
def test_half_a_file_is_named_when_probed_and_when_read(tmp_path, name, options):
    path = write(tmp_path / name, 4, 48000, **options)
    probe(path)
    halve(path)
    for function in (probe, read_audio):
        with pytest.raises(BadAudio, match=f"{name}: .*(truncated|damaged)"):
            function(path)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda path: None, "does not exist"),
        (lambda path: path.touch(), "is empty"),
        (lambda path: path.mkdir(), "not a regular file"),
        (lambda path: path.write_text("<html>404</html>" * 20), "not audio"),
        (lambda path: write(path, np.zeros(0)), "holds no samples"),
        (with_nan, "NaN"),
    ],
)
def test_a_bad_file_is_named_with_its_reason(tmp_path, make, reason):
    make(tmp_path / "bad.wav")
    for function in (probe, read_audio):
        with pytest.raises(BadAudio, match=f"bad.wav: .*{reason}"):
            function(tmp_path / "bad.wav")


def test_audio_beyond_what_the_header_says_is_never_dropped_silently(tmp_path):
    wav = write(tmp_path / "a.wav").read_bytes()
    (tmp_path / "tagged.wav").write_bytes(wav + b"id3 \0\x20\0\0" + wav[:0x2000])
    assert len(read_audio(tmp_path / "tagged.wav")) == 16000
    (tmp_path / "crashed.wav").write_bytes(wav + wav[44:])
    streams = [write(tmp_path / name).read_bytes() for name in ("a.ogg", "b.ogg")]
    (tmp_path / "radio.ogg").write_bytes(b"".join(streams))
    for function in (probe, read_audio):
        with pytest.raises(BadAudio, match="goes on after its header says"):
            function(tmp_path / "crashed.wav")
        with pytest.raises(BadAudio, match="several Ogg streams"):
            function(tmp_path / "radio.ogg")


@pytest.mark.parametrize("order", [1, -1])
def test_mp3_without_a_length_tag_is_read_to_its_end(tmp_path, order):
    # Its first frames then suggest a length that is far too short, or far too long.
    audio = np.r_[tones(5, 44100), np.zeros(5 * 44100, np.float32)][::order]
    soundfile.write(tmp_path / "a.mp3", audio, 44100, bitrate_mode="VARIABLE", compression_level=0)
    (tmp_path / "a.mp3").write_bytes((tmp_path / "a.mp3").read_bytes().replace(b"Xing", b"\0" * 4))
    assert len(read_audio(tmp_path / "a.mp3")) == pytest.approx(160_000, abs=1600)
    assert probe(tmp_path / "a.mp3").frames == pytest.approx(441_000, abs=4410)


def test_joined_mp3_files_read_as_one(tmp_path):
    part = write(tmp_path / "part.mp3", 6, 44100).read_bytes()
    (tmp_path / "joined.mp3").write_bytes(part * 5)
    samples = model_samples(*probe(tmp_path / "joined.mp3")[:2])
    assert samples == pytest.approx(30 * 16000, rel=0.02)
    assert len(read_audio(tmp_path / "joined.mp3")) == samples


def test_a_dropout_in_a_live_recording_keeps_its_time(tmp_path):
    whole = write(tmp_path / "whole.webm", 10, 48000)
    with av.open(whole) as source, av.open(tmp_path / "live.webm", "w") as live:
        stream = live.add_stream_from_template(source.streams.audio[0])
        for number, packet in enumerate(source.demux()):
            if packet.size and number not in range(100, 150):
                packet.stream = stream
                live.mux(packet)
    audio = read_audio(tmp_path / "live.webm")
    assert len(audio) == pytest.approx(160_000, abs=320)
    last = read_audio(tmp_path / "live.webm", start=96000, samples=len(audio) - 96000, to_end=True)
    assert len(last) == len(audio) - 96000


def test_a_listed_length_is_met_exactly_or_the_file_is_named(tmp_path):
    path = write(tmp_path / "a.flac", 3.275)
    for typed in (3.2, 3.3):
        assert len(read_audio(path, samples=int(typed * 16000), to_end=True)) == int(typed * 16000)
    with pytest.raises(BadAudio, match=r"longer than the 2\.00 s"):
        read_audio(path, samples=32000, to_end=True)
    with pytest.raises(BadAudio, match=r"4\.00 s, but it ends at 3\.27 s"):
        read_audio(path, samples=64000, to_end=True)
    for start in (37400, 60000):
        with pytest.raises(BadAudio, match="a segment of it runs to"):
            read_audio(path, start=start, samples=16000)


@pytest.mark.parametrize("name", ["list.mp3", "list.m3u8"])
def test_reading_never_opens_a_url(tmp_path, name):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.mp3"
        playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n"
        (tmp_path / name).write_text(playlist)
        for path in (url, tmp_path / name):
            with pytest.raises(BadAudio):
                read_audio(path)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_plain_audio_needs_no_heavy_import(tmp_path):
    write(tmp_path / "a.flac")
    write(tmp_path / "b.wav")
    script = (
        "import sys; from bestrq_jax.data.sources import load_corpus;"
        "[row.read() for row in load_corpus(sys.argv[1])];"
        "print({'av', 'soxr', 'librosa', 'jax'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True) == "set()\n"


def test_an_array_gives_what_its_file_gives(tmp_path):
    path = write(tmp_path / "a.wav", np.stack([tones(1, 44100, n) for n in (0, 1)], 1), 44100)
    for dtype in ("int16", "int32", "float64"):
        array, rate = soundfile.read(path, dtype=dtype)
        for layout in (array, array.T):
            np.testing.assert_allclose(to_model_audio(layout, rate), read_audio(path), atol=1e-6)
    assert not to_model_audio(np.full(100, 128, np.uint8), 16000).any()


@pytest.mark.parametrize(
    ("array", "rate", "message"),
    [
        ([0.0, np.nan], 16000, "NaN"),
        ([1, 2, 3], 16000, "scale of int64"),
        (np.int32([3000, -200]), 16000, "16-bit"),
        (np.zeros((100, 200)), 16000, "shape"),
        (np.zeros((1, 2, 300)), 16000, "shape"),
        (np.zeros(0), 16000, "no samples"),
        (np.zeros(100), 16, "hertz"),
        (np.zeros(100), None, "hertz"),
    ],
)
def test_an_unclear_array_is_refused(array, rate, message):
    with pytest.raises(UserError, match=message):
        to_model_audio(array, rate)


def test_tags_that_are_not_utf8_do_no_harm(tmp_path):
    path = tmp_path / "old.mka"
    with av.open(path, "w") as container:
        stream = container.add_stream("pcm_s16le", 16000, layout="mono")
        container.metadata["title"] = stream.metadata["title"] = "Caf?"
        frame = av.AudioFrame.from_ndarray(np.full((1, 1600), 8192, np.int16), layout="mono")
        frame.sample_rate = 16000
        container.mux([*stream.encode(frame), *stream.encode()])
    path.write_bytes(path.read_bytes().replace(b"Caf?", "Café".encode("latin-1")))
    np.testing.assert_array_equal(read_audio(path), np.full(1600, 0.25))
