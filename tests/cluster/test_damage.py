"""Damaged files, failed saves, the lock, and resuming far into a run."""

import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from bestrq_jax.cli import main
from bestrq_jax.data.loader import Layout, Loader
from bestrq_jax.data.plan import TrainingPlan
from bestrq_jax.errors import UserError
from bestrq_jax.training import checkpoints
from bestrq_jax.training.checkpoints import Checkpoints
from bestrq_jax.training.metrics_log import MetricsLog, read_metrics
from bestrq_jax.training.run import Run
from tests.cluster.hosts import saved_steps, wait_until
from tests.support import assert_same_weights, logged, train_tiny, train_words


@pytest.fixture(scope="module")
def original(tmp_path_factory, tiny_corpus):
    """A run of five steps with checkpoints 4 and 5, one step short of `tiny_run`."""
    settings = {"train.steps": 5, "train.checkpoint_every": 4}
    return train_tiny(tmp_path_factory.mktemp("five"), tiny_corpus, settings)


@pytest.fixture
def workdir(tmp_path, original):
    return shutil.copytree(original, tmp_path / "run")


def files_of(workdir, step):
    files = (workdir / "checkpoints" / str(step)).rglob("*")
    return sorted((f for f in files if f.is_file()), key=lambda file: file.stat().st_size)


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def truncate(file):
    os.truncate(file, file.stat().st_size // 2)


@pytest.mark.parametrize("harm", [flip_a_bit, truncate, os.unlink])
def test_harm_to_any_file_of_a_checkpoint_is_noticed(workdir, harm):
    saved = Checkpoints(workdir / "checkpoints")
    for file in files_of(workdir, 5):
        if whole := file.read_bytes():
            assert saved.damage(5) is None
            harm(file)
            assert saved.damage(5), file
            file.write_bytes(whole)


@pytest.mark.parametrize("harm", [flip_a_bit, truncate])
def test_a_damaged_newest_checkpoint_is_set_aside(workdir, tiny_corpus, tiny_run, capsys, harm):
    harm(files_of(workdir, 5)[-1])
    train_tiny(workdir, tiny_corpus, {"train.checkpoint_every": 1})
    messages = capsys.readouterr().err
    assert "warning: checkpoint 5 is damaged" in messages
    assert "resuming after step 4" in messages
    assert len(list(workdir.glob("checkpoints/damaged-5-*/checksums.json"))) == 1
    assert saved_steps(workdir) == [5, 6]
    assert logged(workdir, name="loss") == logged(tiny_run, name="loss")
    assert logged(workdir, "valid", "step") == [6]
    assert_same_weights(workdir, tiny_run)


def test_a_run_with_no_intact_checkpoint_is_left_as_it_is(workdir, tiny_corpus):
    for step in (4, 5):
        truncate(files_of(workdir, step)[-1])
    with pytest.raises(UserError, match="every checkpoint"):
        train_tiny(workdir, tiny_corpus)
    assert saved_steps(workdir) == [4, 5]
    assert logged(workdir, name="step") == [1, 2, 3, 4, 5]


def test_inference_passes_over_a_checkpoint_with_damaged_metadata(workdir):
    truncate(workdir / "checkpoints" / "5" / "_CHECKPOINT_METADATA")
    assert Checkpoints(workdir / "checkpoints").choose() == 4


def test_a_failure_of_the_last_save_is_an_error(workdir, tiny_corpus, monkeypatch, capsys):
    def fail(path, text):
        raise OSError(5, "Input/output error")

    monkeypatch.setattr(checkpoints, "write_whole", fail)
    with pytest.raises(SystemExit, match="1"):
        main(train_words(workdir, tiny_corpus))
    assert "error: could not save checkpoint 6" in capsys.readouterr().err
    assert sorted(path.name for path in workdir.glob("checkpoints/*")) == ["4", "5"]
    assert not any(map(Checkpoints(workdir / "checkpoints").damage, (4, 5)))


def test_the_log_survives_a_cut_line_and_a_damaged_one(workdir):
    run = Run(workdir)
    with run.metrics_file.open("ab") as file:
        file.write(b'\0\0\0\n{"step": 6, "spl')
    MetricsLog(run, 4).write(5, "train", {"loss": 1.0})
    lines = map(json.loads, run.metrics_file.read_text().splitlines())
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 5]
    assert read_metrics(run)[-1]["loss"] == 1.0


def test_a_live_run_is_refused_and_a_dead_one_never_blocks(workdir, tiny_corpus, start):
    hold = "with Run(sys.argv[1]).locked(): print('held', flush=True); time.sleep(900)"
    script = f"import sys, time\nfrom bestrq_jax.training.run import Run\n{hold}"
    holder = start([sys.executable, "-c", script, workdir])
    wait_until(lambda: holder.output, holder)
    with pytest.raises(UserError, match="another run is live"):
        train_tiny(workdir, tiny_corpus, {"train.steps": 5})
    holder.kill()
    holder.wait()
    train_tiny(workdir, tiny_corpus, {"train.steps": 5})


def test_another_data_folder_is_refused(workdir, job):
    with pytest.raises(UserError, match="Give the same data, or use a new workdir"):
        train_tiny(workdir, job.folder / "train")
    assert saved_steps(workdir) == [4, 5]


def test_resuming_far_into_a_million_rows_reads_no_skipped_audio():
    samples = np.random.default_rng(0).integers(32000, 320000, 10**6)
    plan = TrainingPlan(samples, seconds_per_update=200, epochs=1, seed=0, most_buckets=12)
    position, read = len(plan) * 9 // 10, set()

    class Rows:
        def __getitem__(self, index):
            read.add(index)
            return SimpleNamespace(index=index, samples=1, window=0)

        def blank(self, samples):
            return {"index": np.array(-1)}

        def load(self, utterance, rng, training):
            return {"index": np.array(utterance.index)}

    layout = Layout([bucket.rows for bucket in plan.buckets], 1, [0])
    with Loader(Rows(), plan, Rows(), layout).calls(position) as calls:
        first = next(calls).batch["index"]
    assert first[first >= 0].tolist() == plan[position][0].rows.tolist()
    ahead = [group for update in range(position, position + 10) for group in plan[update]]
    assert read <= {row for group in ahead for row in group.rows}


def test_a_compiled_program_that_was_cut_short_is_stored_again(tmp_path):
    script = (
        "import jax\nfrom bestrq_jax.training.compilation_cache import mending_cache\n"
        "with mending_cache(): jax.jit(jax.lax.sin)(1.0)"
    )

    def compile_it():
        environ = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
        result = subprocess.run([sys.executable, "-c", script], env=environ, capture_output=True)
        assert (result.returncode, result.stderr) == (0, b"")

    compile_it()
    [entry] = tmp_path.glob("jit_sin-*")
    truncate(entry)
    cut = entry.stat().st_size
    compile_it()
    assert entry.stat().st_size > 1.5 * cut
