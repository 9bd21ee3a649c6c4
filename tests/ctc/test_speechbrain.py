import numpy as np
import pytest
import soundfile

import bestrq_jax
from bestrq_jax.errors import UserError
from bestrq_jax.torch_compat.labels import encode_labels, read_labels
from bestrq_jax.training.config import read_config
from bestrq_jax.training.exporting import export_run
from bestrq_jax.training.importing import import_run
from tests.ctc.tones import rows_of, train_ctc


def assert_encoder_asr_agrees(run, tones, out):
    torch = pytest.importorskip("torch")
    inference = pytest.importorskip("speechbrain.inference.ASR")
    export_run(run, out)
    ours, theirs = bestrq_jax.load(run), inference.EncoderASR.from_hparams(str(out))
    for stem in ("model", "pt_model"):
        getattr(theirs.hparams, stem).load_state_dict(torch.load(out / f"{stem}.ckpt"), strict=True)
    paths, _ = rows_of(tones / "test.csv")
    for path, scores, text in zip(
        paths, ours.log_probs(paths), ours.transcribe(paths), strict=True
    ):
        audio = torch.from_numpy(soundfile.read(path, dtype="float32")[0])[None]
        np.testing.assert_allclose(scores, theirs.encode_batch(audio, torch.ones(1))[0], atol=1e-4)
        assert theirs.transcribe_batch(audio, torch.ones(1))[0][0].split() == text.split() != []


def assert_imports_whole(run, out, tmp_path):
    import_run(out, read_config("ctc"), tmp_path / "back")
    ours, back = bestrq_jax.load(run), bestrq_jax.load(tmp_path / "back")
    assert (back.tokenizer, back.can_stream) == (ours.tokenizer, ours.can_stream)
    for name, value in ours.saved.weights.items():
        # An export freezes the statistics by their count.
        if name != "encoder.normaliser.frames":
            np.testing.assert_array_equal(back.saved.weights[name], value)


def test_characters_go_to_encoder_asr_and_back(ctc_run, tones, tmp_path):
    assert_encoder_asr_agrees(ctc_run, tones, tmp_path / "out")
    assert_imports_whole(ctc_run, tmp_path / "out", tmp_path)
    with pytest.raises(UserError, match="init_from"):
        train_ctc(tmp_path / "back", tones)


@pytest.mark.slow
def test_pieces_trained_from_scratch_with_the_recipes_augmentation_do_too(tones, tmp_path):
    values = {"model.tokens": "unigram", "model.vocabulary": 8, "decode.beam": 20}
    values |= {f"augment.{name}": True for name in ("speed", "drop_freq", "drop_chunk")}
    run = train_ctc(tmp_path / "run", tones, values)
    assert_encoder_asr_agrees(run, tones, tmp_path / "out")
    assert_imports_whole(run, tmp_path / "out", tmp_path)


def test_the_recipes_own_checkpoint_folder_imports(ctc_run, tmp_path):
    pytest.importorskip("torch")
    export_run(ctc_run, folder := tmp_path / "save" / "CKPT+1", suffixes=[".ckpt"])
    (folder / "CKPT.yaml").write_text("unixtime: 1")
    (folder / "hyperparams.yaml").rename(tmp_path / "hyperparams.yaml")
    labels = (folder / "tokenizer.ckpt").rename(tmp_path / "save" / "label_encoder.txt")
    import_run(tmp_path, read_config("ctc"), tmp_path / "run")
    assert bestrq_jax.load(tmp_path / "run").tokenizer.pieces == ["<blank>", " ", "A", "B", "C"]
    labels.write_bytes(encode_labels(["<blank>", " ", "A", "B"], blank_label="<blank>"))
    with pytest.raises(UserError, match=r"does not fit the model: 1\.w\.weight"):
        import_run(tmp_path, read_config("ctc"), tmp_path / "other")


def test_any_label_survives_its_file(tmp_path):
    labels = ["'", '"', " => ", "é\n", "=" * 16, "__import__('os')"]
    (path := tmp_path / "labels").write_bytes(encode_labels(labels).replace(b"\n", b"\r\n"))
    assert read_labels(path) == (labels, {"starting_index": 0})
