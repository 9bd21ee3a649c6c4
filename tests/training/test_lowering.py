"""What can be checked of the GPU's code without one: that it lowers for CUDA."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest

from benchmarks.gpu_checks import CASES, one_call
from bestrq_jax.data.loader import blank_batch
from bestrq_jax.tasks.pretraining import Pretraining
from bestrq_jax.training.devices import Devices, with_shardings
from bestrq_jax.training.steps import Steps
from tests.support import tiny_request


@pytest.fixture(autouse=True)
def as_on_an_h100(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    if jax.__version_info__ >= (0, 11):
        asked = "jax._src.pallas.triton.gpu_info.get_device_kind"
        monkeypatch.setattr(asked, lambda: "NVIDIA H100 80GB HBM3")


def lowered(step, *arguments):
    return step.trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def lowered_call(steps, batch):
    gradients, where = steps.zero_gradients.eval_shape(), np.zeros(4, np.uint32)
    return lowered(steps.accumulate, steps.abstract_weights, gradients, batch, np.float32(1), where)


@pytest.mark.parametrize(
    ("precision", "fused", "presets"),
    [("bf16", False, ""), ("fp16", True, ""), ("bf16", True, "plus")],
)
def test_pretraining_takes_16_bits_and_the_kernel_where_it_should(precision, fused, presets):
    options = {"train.precision": precision, "train.fused_attention": fused}
    config = tiny_request(options, presets).config
    steps = Steps(Pretraining(config, Path()), config, devices := Devices())
    text = lowered_call(steps, with_shardings(blank_batch(steps.task, 47999, 2), devices.by_row))
    assert len(re.findall(r"custom_call @\S*triton", text)) == 2 * fused
    # The filterbank's, the quantizer's and the first convolution's. TF32 would flip codes.
    products = re.findall(r"dot_general.*", text)
    full = [product for product in products if "f16>" not in product]
    assert 3 <= len(full) < len(products) / 4
    assert all("HIGHEST" in product for product in full)


@pytest.mark.parametrize("case", [c for c in CASES if not c.spec.startswith("bestrq")], ids=str)
def test_the_other_tasks_train_and_validate_in_bf16_and_never_in_tf32(case, tmp_path):
    steps, batch = one_call(case, "bf16", tmp_path)
    validation = lowered(steps.evaluate, steps.abstract_weights, batch, False, {})
    for text in (lowered_call(steps, batch), validation):
        products = re.findall(r"stablehlo.(?:dot_general|convolution).*", text)
        assert any("bf16>" in product for product in products)
        assert [each for each in products if "bf16>" not in each and "HIGHEST" not in each] == []
        assert "LayoutConstraint" not in text
