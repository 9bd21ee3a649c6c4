"""`enhance`, in Python and as the command."""

import numpy as np
import pytest
import soundfile

import bestrq_jax
from bestrq_jax import UserError
from tests.enhancement.tiny import ALONE, SAMPLES, drawn_run, noise, request, write
from tests.support import bestrq


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return bestrq_jax.load(drawn_run(tmp_path_factory.mktemp("drawn"), request().config))


@pytest.fixture(scope="module")
def ones(tmp_path_factory):
    return bestrq_jax.load(drawn_run(tmp_path_factory.mktemp("ones"), request().config, mask=1))


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("rate", [8000, 16000, 22050, 44100, 48000])
@pytest.mark.parametrize("shape", [(3,), (255,), (3999,), (3001, 1), (3001, 2), (3, 3001)])
def test_a_mask_of_ones_gives_the_input_back(ones, rate, shape):
    for level in (1, 1e-3):
        audio = level * noise(shape)
        result = ones.enhance(audio, rate, **ALONE)
        assert (result.shape, result.dtype) == (shape, np.float32)
        np.testing.assert_allclose(result, audio, atol=1e-5 * level)


@pytest.mark.parametrize("rate", [16000, 44100])
def test_silence_stays_silent(model, rate):
    assert not model.enhance(np.zeros(SAMPLES, np.int16), rate, **ALONE).any()


def test_a_clip_is_enhanced_alike_alone_and_beside_a_longer_one(model):
    short = noise(3000)
    alone = model.enhance(short, **ALONE)
    assert np.abs(alone - short).max() > 0.01
    np.testing.assert_allclose(model.enhance([noise(9000, 1), short])[1], alone, atol=1e-6)


def test_each_channel_is_enhanced_by_itself(model):
    audio = noise((SAMPLES, 2))
    both = model.enhance(audio, 22050, **ALONE)
    np.testing.assert_allclose(both[:, 0], model.enhance(audio[:, 0], 22050, **ALONE), atol=1e-6)
    second = model.enhance(audio, 22050, channel=1, **ALONE)
    np.testing.assert_allclose(both[:, 1], second, atol=1e-6)


def test_files_keep_their_rate_length_channels_and_level(ones, tmp_path):
    names = {"a/phone.flac": (8000, 1), "studio.wav": (44100, 2), "room.ogg": (48000, 4)}
    for name, (rate, channels) in names.items():
        write(tmp_path / "in" / name, noise((rate // 3, channels)), rate)
    written = ones.enhance_to_folder(tmp_path / "in", tmp_path / "out", **ALONE)
    assert files_in(tmp_path / "out") == ["a/phone.wav", "room.wav", "studio.wav"]
    assert written.left_out == 0
    for name in names:
        given, rate = soundfile.read(tmp_path / "in" / name)
        result, own_rate = soundfile.read((tmp_path / "out" / name).with_suffix(".wav"))
        assert (own_rate, result.shape) == (rate, given.shape)
        np.testing.assert_allclose(result, given, atol=1e-5)


def test_a_segment_is_cut_at_the_files_rate_and_one_past_the_end_is_named(ones, tmp_path, capsys):
    write(tmp_path / "a.wav", audio := noise(48000), 48000)
    (tmp_path / "m.csv").write_text("ID,wav,start,end\nin,a.wav,0.5,0.75\nout,a.wav,0.8,1.2\n")
    results = ones.enhance(tmp_path / "m.csv", **ALONE)
    assert list(results) == ["in"] and "runs to 1.20 s" in capsys.readouterr().err
    np.testing.assert_allclose(results["in"], audio[24000:36000], atol=1e-5)


def test_a_missing_channel_is_named(ones, tmp_path):
    with pytest.raises(UserError, match=r"call\.wav: has no channel 2"):
        ones.enhance(write(tmp_path / "call.wav", noise((100, 2))), channel=2)


@pytest.mark.parametrize(("pcm16", "peak", "said"), [(False, 2, "whole"), (True, 1, "clipped")])
def test_nothing_clips_silently(ones, tmp_path, capsys, pcm16, peak, said):
    write(tmp_path / "in/loud.wav", 10 * noise(SAMPLES))
    write(tmp_path / "in/full.wav", np.sign(noise(SAMPLES)))
    ones.enhance_to_folder(tmp_path / "in", tmp_path / "out", pcm16=pcm16, **ALONE)
    [warning] = capsys.readouterr().err.splitlines()
    assert "loud.wav peaks 6 dB above" in warning and said in warning
    assert soundfile.read(tmp_path / "out/loud.wav")[0].max() == pytest.approx(peak, abs=0.01)


def test_an_input_is_never_replaced_and_another_file_only_when_asked(model, tmp_path):
    given = write(tmp_path / "in/a.wav", noise(SAMPLES))
    earlier = write(tmp_path / "out/a.wav", noise(10))
    (tmp_path / "link").symlink_to(given.parent)
    before = given.read_bytes(), earlier.read_bytes()
    with pytest.raises(UserError, match="is an input"):
        model.enhance_to_folder(given, tmp_path / "link", overwrite=True)
    with pytest.raises(UserError, match="--overwrite"):
        model.enhance_to_folder(given, earlier.parent)
    assert (given.read_bytes(), earlier.read_bytes()) == before
    model.enhance_to_folder(given, earlier.parent, overwrite=True, **ALONE)
    assert soundfile.info(earlier).frames == SAMPLES


def test_a_damaged_input_is_not_replaced_either(model, tmp_path):
    write(tmp_path / "a.flac", noise(SAMPLES))
    (tmp_path / "a.wav").write_bytes(b"half a recording")
    with pytest.raises(UserError, match="is an input"):
        model.enhance_to_folder(tmp_path, tmp_path, overwrite=True)


@pytest.mark.slow
def test_the_command_names_bad_files_and_does_the_rest(model, tmp_path):
    good = write(tmp_path / "in/good.wav", noise((SAMPLES, 2)))
    damaged = write(tmp_path / "in/damaged.flac", noise(SAMPLES))
    content = damaged.read_bytes()
    damaged.write_bytes(content[:1000] + bytes(2000) + content[3000:])
    options = "--out=out", "--channel=1", "--pcm16", "--batch-seconds=0.1"
    result = bestrq("enhance", model.saved.run.path, "in", *options, status=1, cwd=tmp_path)
    assert "damaged.flac" in result.stderr and "1 of 2 inputs" in result.stderr
    assert files_in(tmp_path / "out") == ["good.wav"]
    assert soundfile.info(tmp_path / "out/good.wav").subtype == "PCM_16"
    expected = model.enhance(good, **ALONE)[:, 1]
    np.testing.assert_allclose(soundfile.read(tmp_path / "out/good.wav")[0], expected, atol=2**-15)
