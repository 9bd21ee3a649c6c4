import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bestrq_jax.data.buckets import fit_buckets
from bestrq_jax.data.loader import Layout, cut_into_calls, rows_per_device
from bestrq_jax.data.plan import TrainingPlan
from bestrq_jax.data.selection import fit_durations
from bestrq_jax.data.sources import load_source
from bestrq_jax.training.config import read_config
from bestrq_jax.training.datasets import training_plan


def plan_of(samples, seconds=64, seed=0, epochs=3, **options):
    return TrainingPlan(
        samples, seconds_per_update=seconds, epochs=epochs, seed=seed, most_buckets=12, **options
    )


def lengths(rows, seed=0):
    return np.random.default_rng(seed).integers(2 * 16000, 20 * 16000, rows)


def groups_of(plan, epoch):
    first = epoch * plan.updates_per_epoch
    return [group for t in range(first, first + plan.updates_per_epoch) for group in plan[t]]


def rows_of(plan, epoch):
    return np.concatenate([group.rows for group in groups_of(plan, epoch)])


@settings(max_examples=40)
@given(st.integers(1, 400), st.floats(1, 3000), st.integers(0, 99))
def test_an_epoch_holds_each_row_once_in_a_bucket_that_fits(rows, seconds, seed):
    samples = lengths(rows, seed)
    plan = plan_of(samples, seconds, seed)
    assert sorted(rows_of(plan, 1)) == list(range(rows))
    for group in groups_of(plan, 1):
        bucket = plan.buckets[group.bucket]
        assert samples[group.rows].max() <= bucket.longest
        assert 0 < len(group.rows) <= bucket.rows
        assert set(group.visits) == {1}


@settings(max_examples=20)
@given(st.lists(st.integers(0, 40), min_size=1, max_size=9))
def test_no_other_three_edges_pad_less(cells):
    samples = np.array(cells) * 1280 + 1
    edges, bucket_of = fit_buckets(samples, most=3, padding=0)
    tops = sorted(set(samples + 1278))
    options = itertools.combinations_with_replacement(tops, 2)
    least = min(sum(min(e for e in (*two, tops[-1]) if e >= s) for s in samples) for two in options)
    assert np.array(edges)[bucket_of].sum() == least


def test_an_update_is_found_without_those_before_it():
    plan, fresh = plan_of(lengths(300)), plan_of(lengths(300))
    walked = [plan[t] for t in range(len(plan))]
    for t in (len(plan) - 1, 3, plan.updates_per_epoch):
        assert [g.rows.tolist() for g in fresh[t]] == [g.rows.tolist() for g in walked[t]]


def test_epochs_and_seeds_make_other_batches():
    plan, other = plan_of(lengths(300)), plan_of(lengths(300), seed=1)
    first, *rest = (
        {frozenset(group.rows) for group in groups}
        for groups in (groups_of(plan, 0), groups_of(plan, 1), groups_of(other, 0))
    )
    assert all(len(first & batches) < len(first) / 4 for batches in rest)


def test_updates_hold_the_audio_that_was_asked_for():
    samples = lengths(20000)
    plan = plan_of(samples, seconds=6400)
    held = [sum(samples[g.rows].sum() for g in plan[t]) for t in range(plan.updates_per_epoch)]
    np.testing.assert_allclose(np.array(held) / 16000, 6400, rtol=0.1)


def test_weights_set_each_source_s_share_and_every_row_has_its_turn():
    samples, source = lengths(1100), np.repeat([0, 1], [1000, 100])
    plan = plan_of(samples, source=source, weights=[1, 1])
    rows = rows_of(plan, 0)
    assert np.average(source[rows], weights=samples[rows]) == pytest.approx(0.5, abs=0.02)
    groups = [group for epoch in range(3) for group in groups_of(plan, epoch)]
    drawn = [pair for group in groups for pair in zip(group.rows, group.visits, strict=True)]
    assert {row for row, _ in drawn} == set(range(1100))
    # So that a repeated row is never masked alike.
    assert len(set(drawn)) == len(drawn)


@pytest.mark.parametrize(
    ("preset", "device", "devices"), [("small", 36, 1), ("", 36, 1), ("", 400, 8)]
)
def test_real_speech_needs_few_shapes_and_little_padding(shared_data, preset, device, devices):
    corpus = load_source(shared_data / "LibriSpeech" / "train-clean-5")
    corpus = fit_durations(corpus, min_seconds=2, max_seconds=60, split_long=True)[0]
    plan = training_plan(corpus, read_config(f"bestrq:{preset}", {"data.train": "."}).config)
    rows = [rows_per_device(bucket, device, devices) for bucket in plan.buckets]
    calls = cut_into_calls(groups_of(plan, 0), Layout(rows, devices, [0]))
    computed = sum(devices * rows[c.bucket] * plan.buckets[c.bucket].longest for c in calls)
    assert len(plan.buckets) <= 12
    assert 1 - corpus.samples.sum() / computed < 0.1
