"""The contract of the two fused families, run as --device says, and as PTX."""

import math

import pytest
import torch

from tconv.errors import KernelError
from tconv.hardware.device import target
from tconv.ops import task_of
from tconv.ops.conv.kernels.common import indexing
from tconv.ops.conv_norm import reference
from tconv.ops.conv_norm.problem import FUSED_ACTIVATIONS, FUSED_PASSES
from tconv.tuning import check
from tconv.workloads import inspection
from tests.fused.support import assert_right, fused_layer, kernel_of, run_task

pytestmark = pytest.mark.kernel

ROWS = {"layout": "contiguous"}
INFERS = {"norm_after": "running", "bias": True}
CASES = {
    "3x3": {"input": (2, 24, 9, 10), "bias": True},
    "3x3 stride 2, padded after": {
        "input": (2, 6, 10, 8),
        "stride": 2,
        "padding": "same",
        "norm_before": "silu",
    },
    "3x3 rows": {"input": (3, 3, 12, 16), "norm_before": "hardswish", "dtype": "float16", **ROWS},
    "3x3 inference": {"input": (2, 5, 7, 11), "activation": "silu", **INFERS},
    "5x5": {"input": (2, 4, 11, 9), "taps": 5, "norm_before": "relu", "dtype": "float32"},
    "5x5 stride 2, rows": {"input": (2, 3, 11, 13), "taps": 5, "stride": 2, "dtype": "float64", **ROWS},
    "no first norm": {"norm_before": None, "dtype": "float32"},
    "no second norm": {"norm_before": "linear", "norm_after": None, "padding": 0},
    "one cell": {"input": (3, 4, 1, 1), "padding": 2, "dtype": "float32"},
    "cells that no window reads": {"input": (1, 2, 8, 4), "stride": 2, "padding": 0, "dtype": "float32"},
    "tall, in bands": {"input": (1, 2, 40, 3), "activation": "relu6", "stride": 2, **INFERS, **ROWS},
    "many walks": {"input": (70, 2, 17, 2), "dtype": "float32"},
    "unaligned weight": {"weight_offset": 1, "weight_strides": (1, 1, 8, 24)},
}
QUICK = list(CASES)[:4]


@pytest.mark.parametrize("case", CASES)
def test_default_config_is_right(case, device, launched):
    assert_right(fused_layer(**CASES[case]), device, launched)


@pytest.mark.ptx
@pytest.mark.parametrize(
    ("way", "case"),
    [
        pytest.param("sm_90", "3x3", marks=pytest.mark.oldest),
        *(("sm_90", name) for name in QUICK[1:]),
        *(pytest.param("sm_90", name, marks=pytest.mark.slow) for name in CASES if name not in QUICK),
        ("sm_80", "3x3"),
        *(pytest.param("sm_80", name, marks=pytest.mark.slow) for name in CASES if name != "3x3"),
    ],
)
def test_compiled_code_is_right(case, device, launched):
    assert_right(fused_layer(**CASES[case]), device, launched)


@pytest.mark.parametrize(
    ("case", "seed"),
    [
        pytest.param(case, seed, marks=[] if case in QUICK and seed == 1 else pytest.mark.slow)
        for case in CASES
        for seed in (1, 2, 3)
    ],
)
def test_other_configs_are_right(case, seed, device, launched):
    assert_right(fused_layer(**CASES[case]), device, launched, seed)


@pytest.mark.slow
@pytest.mark.parametrize("activation", FUSED_ACTIVATIONS)
@pytest.mark.parametrize("layout", ["channels_last", "contiguous"])
@pytest.mark.parametrize(("taps", "stride"), [(3, 1), (3, 2), (5, 1), (5, 2)])
def test_every_covered_form(taps, stride, layout, activation, device, launched):
    fields = {"taps": taps, "stride": stride, "layout": layout, "norm_before": activation}
    assert_right(fused_layer(**fields), device, launched)
    launched.clear()
    assert_right(fused_layer(**fields, **INFERS, activation=activation), device, launched)


def test_indices_of_64_bits(device, launched, monkeypatch):
    monkeypatch.setattr(indexing, "_INT32_LIMIT", 0)
    assert_right(fused_layer(), device, launched)
    assert all(launch.arguments["WIDE"] for plan in launched for launch in plan.launches)


def test_the_variance_survives_a_bias_of_300_deviations(device, launched):
    task = task_of(fused_layer((4, 4, 20, 20), dtype="float32", bias=True).problem("fused_forward"))
    deviation = run_task(task, device)[2]["variance"].sqrt()
    _, _, results = run_task(task, device, change=lambda given: given["bias"].copy_(300 * deviation))
    mean, variance = reference.moments(results["y"].double())
    assert (mean > 290 * deviation).all() and launched.kernels == ["depthwise_slide"] * 2
    torch.testing.assert_close(results["variance"].double(), variance, rtol=2e-5, atol=0)
    torch.testing.assert_close(results["mean"].double(), mean, rtol=1e-6, atol=0)


def test_the_statistics_are_those_of_the_rounded_output(device, launched):
    task = task_of(fused_layer(bias=True).problem("fused_forward"))
    _, _, results = run_task(task, device, change=lambda given: given["bias"].fill_(1000))
    assert launched.kernels == ["depthwise_slide"]
    torch.testing.assert_close(results["variance"], reference.moments(results["y"])[1], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "operand", "result"),
    [("fused_forward", "x", "y"), ("fused_backward", "dy", "dx"), ("statistics_backward", "y", "dx")],
)
def test_a_nan_reaches_only_its_window_and_its_channels_sums(name, operand, result, device, launched):
    task = task_of((layer := fused_layer(norm_before="silu")).problem(name))
    _, _, results = run_task(task, device, change=lambda given: given[operand][-1, 1, -1, -1].fill_(math.nan))
    window = torch.zeros_like(results[result], dtype=torch.bool)
    window[-1, 1, -2:, -2:] = True
    assert torch.equal(results.pop(result).isnan(), window)
    for key, sums in results.items():
        by_channel = (sums.T if key == "sums" else sums).reshape(8, -1)
        assert by_channel.isnan().any(1).tolist() == [channel == 1 for channel in range(8)]
    assert launched.kernels == [kernel_of(layer, name)]


@pytest.mark.parametrize("name", FUSED_PASSES)
def test_the_same_config_gives_the_same_bits_and_the_check_sees_each_result(name, device, launched):
    layer = fused_layer(norm_after=None if name == "pooling_forward" else "batch")
    inputs, plan, results = run_task(task := task_of(layer.problem(name)), device)
    assert all(map(torch.equal, results.values(), plan.trial(inputs).values()))
    assert launched.kernels == [kernel_of(layer, name)] * 2
    for key in results:
        with pytest.raises(KernelError, match=f"in {key},"):
            check.require_right(task, plan, inputs, results | {key: results[key] * 1.03})


@pytest.mark.parametrize(
    ("fields", "budgets"),
    [
        pytest.param({}, (40, 59), marks=pytest.mark.long),
        pytest.param({"stride": 2}, (25, 44), marks=pytest.mark.long),
        pytest.param({"norm_after": "running", "activation": "silu"}, (40,), marks=pytest.mark.slow),
        pytest.param({"norm_before": "relu6"}, (40, 59), marks=pytest.mark.slow),
        pytest.param(ROWS, (40, 59), marks=pytest.mark.slow),
        pytest.param({"stride": 2, **ROWS}, (25, 44), marks=pytest.mark.slow),
    ],
)
def test_3x3_kernels_are_within_their_budgets(fields, budgets):
    """A budget is the instructions that an H100 can issue while it moves a cell's bytes."""
    layer = fused_layer((128, 144, 56, 56), **{"norm_before": "silu"} | fields)
    for name, budget in zip(layer.passes, budgets, strict=True):
        row = inspection.inspect_pass(layer, name, target("sm_90"))
        assert row["instructions_per_element"] <= budget and row["spill_bytes"] == 0
