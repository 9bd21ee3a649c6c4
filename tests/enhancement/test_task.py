"""Training and evaluation, on mixtures and on pairs."""

import json
import shutil

import jax
import numpy as np
import pytest

import bestrq_jax
from bestrq_jax import UserError
from bestrq_jax.audio.quality import si_sdr
from bestrq_jax.data.loader import blank_batch
from bestrq_jax.data.sources import load_corpus
from bestrq_jax.inference.evaluation import evaluate
from bestrq_jax.tasks.enhancement import Enhancement
from bestrq_jax.tasks.enhancement_pairs import clean_version, find_pairs
from bestrq_jax.training.trainer import train
from tests.enhancement.tiny import ALONE, drawn_run, noise, request, shapes_of, write
from tests.support import bestrq, logged

LENGTH = 12000


def tone(index):
    time = np.arange(LENGTH) / 16000
    return np.float32(0.2 * np.sin(2 * np.pi * (300 + 20 * index) * time) * np.sin(9 * time))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """`clean` and `noisy` are pairs, `valid` more clean tones, and `hiss` noise."""
    folder = tmp_path_factory.mktemp("data")
    for index in range(8):
        write(folder / f"clean/{index}.wav", tone(index))
        write(folder / f"noisy/{index}.wav", tone(index) + noise(LENGTH, index) / 2)
        write(folder / f"valid/{index}.wav", tone(index + 0.5))
    write(folder / "hiss/0.wav", noise(40000))
    return folder


@pytest.fixture(scope="module")
def run(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("run")
    values = {"data.train": data / "clean", "data.valid": data / "valid"}
    values |= {"data.noise": shutil.copytree(data / "hiss", folder / "hiss")}
    values |= {"data.crop_seconds": 0.3, "train.learning_rate": 0.03, "train.warmup_steps": 0}
    values |= {"train.steps": 40, "train.eval_every": 20}
    assert train(request(values, "demo"), folder / "run")
    shutil.rmtree(folder / "hiss")
    return folder / "run"


def test_the_template_has_its_number_of_parameters():
    config = request({"model.width": 256, "model.projection": 128}).config
    assert sum(like.size for like in shapes_of(config).values()) == 2_042_753


def test_training_removes_noise_from_mixtures_that_stay_fixed(run):
    first, last = logged(run, "valid")
    assert last["si_sdr"] > last["si_sdr_noisy"] + 4 and 0 < last["si_sdr_noisy"] < 15
    assert first["si_sdr_noisy"] == last["si_sdr_noisy"] and last["utterances"] == 8


def test_the_best_run_by_stoi_opens_without_its_noise_and_keeps_the_level(run):
    model = bestrq_jax.load(run)
    assert model.saved.step == max(logged(run, "valid"), key=lambda line: line["stoi"])["step"]
    clean = tone(3)[:8000]
    result = model.enhance(clean + noise(8000) / 4, **ALONE)
    assert result @ clean / (clean @ clean) == pytest.approx(1, abs=0.25)


def test_evaluate_makes_validations_mixtures_again(run, data):
    scores = evaluate(run, data / "valid", sounds={"noise": str(data / "hiss")}, step=40)
    last = logged(run, "valid")[-1]
    for name in ("loss", "stoi", "stoi_noisy", "si_sdr", "si_sdr_noisy"):
        assert scores[name] == pytest.approx(last[name], rel=1e-5)


def test_pairs_are_scored_as_they_are(run, data):
    scores = evaluate(run, data / "noisy", sounds={"noise": str(data / "hiss")})
    expected = [si_sdr(tone(i), tone(i) + noise(LENGTH, i) / 2) for i in range(8)]
    assert scores["si_sdr_noisy"] == pytest.approx(np.mean(expected))
    assert (run / f"evaluations/noisy-{scores['step']}.txt").read_text().count("si_sdr_noisy") == 8


def test_evaluation_mixes_every_row_at_the_true_ratio(data, tmp_path):
    values = {"data.noise": data / "hiss", "augment.noise_snr": "6,6", "augment.gain": "-20,-20"}
    task = Enhancement(request(values | {"augment.probability": 1e-9}).config, tmp_path)
    corpus = load_corpus(str(data / "clean"))
    task.use({"train": corpus, "noise": load_corpus(str(data / "hiss"))})
    batch = blank_batch(task, LENGTH, 2)
    for training in (0, 1):
        for name, value in task.load(corpus[0], np.random.default_rng(0), training).items():
            batch[name][training] = value
    noisy, clean = jax.device_get(jax.jit(task.augmenter.corrupt)(batch))
    ratio = np.linalg.norm(clean[0]) / np.linalg.norm(noisy[0] - clean[0])
    assert 20 * np.log10(ratio) == pytest.approx(6, abs=1e-3)
    np.testing.assert_allclose(noisy[1], tone(0) / 10, atol=1e-7)


def test_without_noise_or_pairs_it_refuses_before_a_scan(tmp_path):
    with pytest.raises(UserError, match="bestrq download rirs-noises"):
        train(request({"data.train": tmp_path / "never scanned"}), tmp_path / "run")


def test_clean_speech_cannot_be_evaluated_without_noise(data, tmp_path):
    with pytest.raises(UserError, match=r"no noise to mix into .*valid"):
        evaluate(drawn_run(tmp_path, request().config), data / "valid")


@pytest.mark.parametrize(
    "override",
    ["augment.speed=true", "model.hop_ms=20", "model.loss=l1", "augment.gain=3,1", "model.width=0"],
)
def test_a_value_that_cannot_work_is_named(override, tmp_path):
    key, value = override.split("=")
    with pytest.raises(UserError, match=key):
        Enhancement(request({key: value}).config, tmp_path)


@pytest.mark.parametrize("column", ["clean_wav", "Clean", "clean path"])
@pytest.mark.parametrize("root", ["", "$data_root/", "{data_root}/"])
def test_a_manifest_names_clean_files_that_move_with_it(data, tmp_path, column, root):
    here = shutil.copytree(data, tmp_path / "here")
    rows = [{"wav": f"{root}noisy/{i}.wav", column: f"{root}clean/{i}.wav"} for i in range(2)]
    (here / "pairs.json").write_text(json.dumps(dict(enumerate(rows))))
    corpus = find_pairs(load_corpus(str(here / "pairs.json")))
    corpus.save(tmp_path / "list")
    moved = corpus.open(tmp_path / "list", str(here.rename(tmp_path / "there") / "pairs.json"))
    np.testing.assert_array_equal(clean_version(moved[1]).read(), tone(1))


def test_rows_without_a_matching_clean_file_are_named_and_left_out(data, tmp_path, capsys):
    short = write(tmp_path / "short.wav", tone(1)[:-160])
    cleans = [data / "clean/0.wav", short, tmp_path / "gone.wav", ""]
    rows = [f"row{i},{data}/noisy/{i}.wav,{clean}\n" for i, clean in enumerate(cleans)]
    (tmp_path / "pairs.csv").write_text("".join(["ID,wav,clean_wav\n", *rows]))
    assert [row.id for row in find_pairs(load_corpus(str(tmp_path / "pairs.csv")))] == ["row0"]
    said = capsys.readouterr().err
    assert f"lasts 0.750 s, but its clean file {short} lasts 0.740 s" in said
    assert "gone.wav does not exist" in said and "3 of 4" in said


def test_noisy_files_are_not_taken_for_clean_if_their_partners_are_left_empty(data, tmp_path):
    (tmp_path / "pairs.csv").write_text(f"Noisy;Clean\n{data}/noisy/0.wav;\n")
    with pytest.raises(UserError, match=r'"Clean" of .*pairs.csv is empty'):
        find_pairs(load_corpus(str(tmp_path / "pairs.csv")))


def test_crops_of_a_pair_stay_aligned(data, tmp_path):
    task = Enhancement(request({"data.crop_seconds": 0.25}).config, tmp_path)
    crops = task.prepare({"train": task.admit(load_corpus(str(data / "noisy")))}, None)["train"]
    row = task.load(crops[4], np.random.default_rng(0), True)
    np.testing.assert_array_equal(row["clean"], tone(1)[4000:8000])
    np.testing.assert_array_equal(row["audio"], (tone(1) + noise(LENGTH, 1) / 2)[4000:8000])


@pytest.mark.slow
def test_the_config_runs_bare(tmp_path):
    quick = "--config.train.steps=30", "--config.model.layers=1"
    bestrq("train", "--config=configs/enhancement.py", *quick, cwd=tmp_path)
    [scores] = logged(tmp_path / "runs/enhancement-demo", "valid")
    assert scores["si_sdr"] > scores["si_sdr_noisy"]
