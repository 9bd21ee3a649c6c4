from contextlib import contextmanager

import jax
import numpy as np
import pytest

import bestrq_jax


@pytest.fixture(scope="session")
def encoder(tiny_run):
    return bestrq_jax.load(tiny_run)


@pytest.fixture(scope="session")
def causal(streaming_run):
    return bestrq_jax.load(streaming_run)


@pytest.fixture(scope="session")
def sound():
    """Makes noise whose level and colour keep changing, so that no two frames are alike."""

    def make(samples, seed=0):
        rng, time = np.random.default_rng(seed), np.arange(samples) / 16000
        tone = np.sin(2 * np.pi * (500 + 40 * seed) * time + 300 * np.sin(3 * time))
        level = 0.12 + 0.1 * np.sin(7 * time + seed)
        return (level * (tone + rng.normal(0, 0.5, samples))).astype(np.float32)

    return make


@pytest.fixture
def compilations():
    """A context that lists the functions that are lowered in it, cached on disk or not."""

    @contextmanager
    def record():
        names = []

        def listen(event, seconds, **details):
            if event == "/jax/core/compile/jaxpr_to_mlir_module_duration":
                names.append(details["fun_name"])

        jax.monitoring.register_event_duration_secs_listener(listen)
        try:
            yield names
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)

    return record
