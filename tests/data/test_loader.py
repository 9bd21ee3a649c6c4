import shutil

import numpy as np
import pytest

from bestrq_jax.data.loader import TALLIED, TALLY, Layout, Loader
from bestrq_jax.data.plan import TrainingPlan
from bestrq_jax.data.sources import load_source


class Recorder:
    """Rows that say which utterance they are, and what they drew."""

    def __init__(self):
        self.read = []

    def blank(self, samples):
        return {"audio": np.zeros(samples, np.float32), "draw": np.zeros(())}

    def load(self, utterance, rng, training):
        self.read.append(utterance.id)
        return {"audio": utterance.read(), "draw": np.array(rng.random())}


def updates(folder, layout, position=0, task=None, corpus=None):
    """The rows of each update, as (samples, draw), and the tally of them all."""
    corpus = corpus or load_source(folder)
    plan = TrainingPlan(corpus.samples, seconds_per_update=12, epochs=2, seed=0, most_buckets=1)
    found, tally = [[]], np.zeros(len(TALLIED))
    with Loader(corpus, plan, task or Recorder(), layout).calls(position) as calls:
        for call in calls:
            assert len(call.batch["draw"]) == layout.rows[0] * len(layout.local)
            tally += call.batch[TALLY].sum(0)
            for audio, draw in zip(call.batch["audio"], call.batch["draw"], strict=True):
                if draw:
                    found[-1].append((len(np.trim_zeros(audio, "b")), draw))
            if call.last:
                found.append([])
    return [sorted(rows) for rows in found[:-1]], dict(zip(TALLIED, tally, strict=True))


def test_any_layout_reads_the_same_rows_with_the_same_draws(tiny_corpus):
    whole, tally = updates(tiny_corpus, Layout([5], 1, [0]))
    assert tally["rows"] == len({draw for rows in whole for _, draw in rows}) == 42
    assert updates(tiny_corpus, Layout([2], 1, [0]))[0] == whole
    first, second = (updates(tiny_corpus, Layout([1], 4, own))[0] for own in ([0, 1], [2, 3]))
    assert [sorted(a + b) for a, b in zip(first, second, strict=True)] == whole


def test_resuming_decodes_nothing_that_it_skips(tiny_corpus):
    whole, task = updates(tiny_corpus, Layout([5], 1, [0]))[0], Recorder()
    assert updates(tiny_corpus, Layout([5], 1, [0]), position=7, task=task)[0] == whole[7:]
    assert len(task.read) == sum(map(len, whole[7:]))


def test_a_file_that_has_gone_becomes_a_counted_filler_row(tiny_corpus, tmp_path, capsys):
    folder = shutil.copytree(tiny_corpus, tmp_path / "corpus")
    corpus = load_source(folder)
    (folder / "03.flac").unlink()
    found, tally = updates(folder, Layout([5], 1, [0]), corpus=corpus)
    assert (tally["rows"], tally["bad"], sum(map(len, found))) == (42, 2, 40)
    assert capsys.readouterr().err.count("03.flac") == 1


def test_a_fault_of_the_task_is_raised_not_counted(tiny_corpus):
    task = Recorder()
    task.load = lambda *_: 1 / 0
    with pytest.raises(ZeroDivisionError):
        updates(tiny_corpus, Layout([5], 1, [0]), task=task)
