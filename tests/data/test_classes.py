"""Where classes come from, and how each is split."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bestrq_jax.data.classes import split_classes, with_folder_classes
from bestrq_jax.data.corpus import Listing, join
from bestrq_jax.data.origin import Origin
from bestrq_jax.data.selection import fit_durations
from bestrq_jax.errors import UserError


def corpus_of(paths, **columns):
    rows, cells = len(paths), {"ID": list(map(str, range(len(paths)))), "wav": paths, **columns}
    text = {name: pa.chunked_array([each], pa.large_string()) for name, each in cells.items()}
    numbers = np.full(rows, 160_000), np.zeros(rows), np.ones(rows, bool)
    return join([Listing(Origin("folder", Path("/data")), text, *numbers, [], {})])


def classes(corpus):
    return [each.labels["spk_id"] for each in corpus]


def test_a_folder_without_labels_gives_its_subfolders():
    paths = ["small/en/x/1.wav", "large/de/1.wav"]
    assert classes(with_folder_classes(corpus_of(paths), "spk_id")) == ["small", "large"]
    below = with_folder_classes(corpus_of(paths), "spk_id", ["small", "large"])
    assert classes(below) == ["en", "de"]
    own = with_folder_classes(corpus_of(paths, spk_id=["19", "26"]), "spk_id")
    assert classes(own) == ["19", "26"]


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (["a/1.wav", "2.wav"], "2.wav lies in no class"),
        (["train/a/1.wav", "Test/a/1.wav"], "not cl"),
    ],
)
def test_a_folder_whose_classes_are_unclear_is_refused(paths, message):
    with pytest.raises(UserError, match=message):
        with_folder_classes(corpus_of(paths), "spk_id")


@pytest.mark.parametrize(
    "layout", ["a/video{0}/{1}.wav", "flat/19-{0}-{1:04}.flac", "call{0}.wav", "column"]
)
def test_no_recording_is_on_two_sides(layout):
    rows = [(recording, index) for recording in range(10) for index in range(4)]
    columns = {"spk_id": ["a"] * 40}
    if layout == "column":
        layout, columns["recording"] = "{0}_{1}.wav", [str(row[0]) for row in rows]
    corpus = corpus_of([layout.format(*row) for row in rows], **columns)
    parts, flattered = split_classes(corpus, "spk_id", 2)
    assert [len({int(each.id) // 4 for each in part}) for part in parts] == [8, 1, 1]
    assert list(map(len, parts)) == [32, 4, 4] and not flattered


def test_a_class_of_one_long_file_is_split_by_window_and_named():
    corpus = corpus_of(["a.wav"], spk_id=["a"])
    windows, _ = fit_durations(corpus, min_seconds=0, max_seconds=1, split_long=True)
    parts, flattered = split_classes(windows, "spk_id", 2)
    assert list(map(len, parts)) == [8, 1, 1] and flattered == ["a"]


@settings(max_examples=40)
@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 4)), min_size=1, max_size=60))
def test_every_row_is_in_one_part_and_every_class_trains(rows):
    paths = [f"{name}/{recording}/{at}.wav" for at, (name, recording) in enumerate(rows)]
    names = [name for name, _ in rows]
    parts, flattered = split_classes(corpus_of(paths, spk_id=names), "spk_id", 2)
    assert sorted(int(each.id) for part in parts for each in part) == list(range(len(rows)))
    for name in set(names):
        sides = [name in classes(part) for part in parts]
        assert sides == [names.count(name) > at for at in range(3)]
        assert (name in flattered) == (len({row for row in rows if row[0] == name}) < 3)
