"""The contract of the two pointwise families, run as --device says, and as PTX."""

import math
import random

import pytest
import torch

from tconv.errors import ArgumentError, KernelError
from tconv.hardware.device import target
from tconv.launch import triton_api
from tconv.launch.plan import launches_for
from tconv.ops import task_of
from tconv.ops.conv import blocks
from tconv.ops.conv.kernels.common import indexing
from tconv.ops.conv_norm import reference
from tconv.tuning import check
from tests.fused.support import assert_right, kernel_of, pointwise_layer, run_task

pytestmark = pytest.mark.kernel
SLOW = pytest.mark.slow

BOTH = {"norm_before": "hardswish", "norm_after": "batch"}
CASES = {
    "expanding": {"outputs": 144, "norm_after": "batch", "bias": True},
    "projecting": {"input": (3, 144, 7, 7), "outputs": 24, "norm_before": "relu6", "dtype": "float16"},
    "gated": {"input": (5, 72, 5, 5), "norm_before": "silu", "gate": True},
    "only gated": {"gate": True, "bias": True, "dtype": "float32", "tf32": True},
    "between two, wide": {"input": (2, 40, 6, 6), "outputs": 520, **BOTH},
    "deep": {"input": (2, 300, 5, 6), "outputs": 20, **BOTH},
    "odd channels": {"input": (2, 5, 7, 3), "outputs": 3, "dtype": "float64", **BOTH},
    "float32": {"dtype": "float32", "tf32": False, "norm_before": "linear", "norm_after": "batch"},
    "one cell": {"input": (3, 4, 1, 1), "norm_before": "relu", "output_layout": "channels_last"},
    "unaligned weight": {"weight_offset": 1, "weight_strides": (1, 40, 1, 1), **BOTH},
}
QUICK = list(CASES)[:3]


@pytest.mark.parametrize("case", CASES)
def test_default_config_is_right(case, device, launched):
    assert_right(pointwise_layer(**CASES[case]), device, launched)


@pytest.mark.ptx
@pytest.mark.parametrize(
    ("way", "case"),
    [
        *(pytest.param("sm_90", name, marks=pytest.mark.oldest if name in QUICK else SLOW) for name in CASES),
        *(pytest.param("sm_80", name, marks=SLOW) for name in CASES),
    ],
)
def test_compiled_code_is_right(case, device, launched):
    assert_right(pointwise_layer(**CASES[case]), device, launched)


@SLOW
@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize("case", CASES)
def test_other_configs_are_right(case, seed, device, launched):
    assert_right(pointwise_layer(**CASES[case]), device, launched, seed)


def assert_right_on_one_sm(layer, name, choose, launched):
    """Its loops then make many trips, and go round their shared buffers."""
    task, card, cpu = task_of(layer.problem(name)), target("sm_90")._replace(sms=1), torch.device("cpu")
    plan, inputs = task.bind(choose(task.candidates(card)), card, cpu), task.make_inputs(cpu)
    check.require_right(task, plan, inputs, plan.trial(inputs))
    assert launched.kernels[-1] == kernel_of(layer, name)


@pytest.mark.ptx
@pytest.mark.oldest
@pytest.mark.parametrize("way", ["sm_90"])
def test_a_tile_may_feed_an_asynchronous_dot_and_a_synchronous_one(launched):
    """96 channels are a piece of 64 and one of 32."""
    wanted = {"block_m": 64, "block_x": 16, "block_y": 128, "warps": 4, "stages": 3, "programs_per_sm": 1}
    layer = pointwise_layer((2, 16, 16, 16), 96, norm_after="batch")
    assert_right_on_one_sm(
        layer, "statistics_backward", lambda space: next(c for c in space if c.config == wanted), launched
    )


@SLOW
@pytest.mark.ptx
@pytest.mark.parametrize("way", ["sm_90"])
@pytest.mark.parametrize("seed", range(40))
def test_random_pipelines_have_no_race(seed, launched):
    draw = random.Random(seed)
    norms = draw.choice([{"norm_after": "batch"}, {"norm_before": "relu6"}, {"gate": True}, BOTH])
    inputs, outputs = draw.choices((16, 24, 64, 96, 144, 320), k=2)
    dtype = {"dtype": "float32", "tf32": True} if seed % 5 == 0 else {}
    layer = pointwise_layer((3, inputs, 15, 16), outputs, **norms, **dtype)
    for name in layer.passes:
        assert_right_on_one_sm(layer, name, draw.choice, launched)


def test_a_large_weight_leaves_dx_to_the_product():
    for outputs, kernels in ((144, []), (960, ["pointwise_product"])):
        task = task_of(
            pointwise_layer((128, outputs // 6, 14, 14), outputs, norm_after="batch").problem(
                "statistics_backward"
            )
        )
        launches = launches_for(task.problem, task.default(card := target("sm_90")), card)
        assert [each.kernel.__name__ for each in launches] == [
            "pointwise_backward",
            "reduce_splits",
            *kernels,
        ]


@pytest.mark.parametrize("case", QUICK)
def test_another_batch_size_has_the_same_configs_and_binaries(case):
    card, (_, *rest) = target("sm_90"), CASES[case].get("input", (3, 24, 9, 10))
    layers = [pointwise_layer(**CASES[case] | {"input": (batch, *rest)}) for batch in (3, 700)]
    for name in layers[0].passes:
        small, large = (task_of(layer.problem(name)) for layer in layers)
        assert small.candidates(card) == large.candidates(card)
        first, second = (launches_for(task.problem, small.default(card), card) for task in (small, large))
        assert triton_api.binaries(first) == triton_api.binaries(second)


def test_indices_of_64_bits_and_a_check_in_several_parts(device, launched, monkeypatch):
    monkeypatch.setattr(indexing, "_INT32_LIMIT", 0)
    monkeypatch.setattr(blocks, "MOST_ELEMENTS", 4 * 40 * 10 * 4)
    assert_right(pointwise_layer(**BOTH, gate=True), device, launched)
    assert all(launch.arguments["WIDE"] for plan in launched for launch in plan.launches)


def test_the_variance_survives_a_bias_of_300_deviations(device, launched):
    layer = pointwise_layer((4, 8, 20, 20), 4, dtype="float32", tf32=False, bias=True, norm_after="batch")
    deviation = run_task(task := task_of(layer.problem("fused_forward")), device)[2]["variance"].sqrt()
    _, _, results = run_task(task, device, change=lambda given: given["bias"].copy_(300 * deviation))
    mean, variance = reference.moments(results["y"].double())
    assert (mean > 290 * deviation).all() and launched.kernels == ["pointwise_product"] * 2
    torch.testing.assert_close(results["variance"].double(), variance, rtol=2e-5, atol=0)
    torch.testing.assert_close(results["mean"].double(), mean, rtol=1e-6, atol=0)


def test_a_nan_reaches_only_its_pixel_and_its_channels_weights(device, launched):
    layer, pixel = (
        pointwise_layer(norm_before="silu"),
        torch.zeros(3, 1, 9, 10, dtype=torch.bool, device=device),
    )
    pixel[-1, :, -1, -1] = True
    for name, operand, result in (("fused_forward", "x", "y"), ("fused_backward", "dy", "dx")):
        spoil = lambda given, operand=operand: given[operand][-1, 1, -1, -1].fill_(math.nan)  # noqa: E731
        _, _, results = run_task(task_of(layer.problem(name)), device, change=spoil)
        assert torch.equal(results[result].isnan(), pixel.expand_as(results[result]))
    assert results["dw"].isnan().flatten(1).any(1).nonzero().tolist() == [[1]]
    assert launched.kernels == ["pointwise_product", "pointwise_backward"]


@pytest.mark.parametrize("name", ["fused_forward", "statistics_backward"])
def test_the_same_config_gives_the_same_bits_and_the_check_sees_each_result(name, device, launched):
    layer = pointwise_layer(**BOTH)
    inputs, plan, results = run_task(task := task_of(layer.problem(name)), device)
    assert all(map(torch.equal, results.values(), plan.trial(inputs).values()))
    assert launched.kernels == [kernel_of(layer, name)] * 2 and len(results) == 3
    for key in results:
        with pytest.raises(KernelError, match=f"in {key},"):
            check.require_right(task, plan, inputs, results | {key: results[key] * 1.03})


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"gate": True, "layout": "contiguous"}, "must be channels-last"),
        ({"gate": True, "stride": 2}, "no stride and no padding"),
        ({"norm_after": "running"}, "only the batch's statistics"),
        ({"gate": "yes"}, "gate must be true or false"),
        ({"gate": True, "weight": [24, 1, 3, 3], "groups": 24}, "only a dense 1x1 layer takes a gate"),
        ({"gate": True, "tensors": {}}, "applies no norm"),
        ({"norm_after": "batch", "passes": "fused_backward"}, "fused_forward and statistics_backward, not"),
    ],
)
def test_a_workload_names_what_cannot_be_fused(fields, cause):
    with pytest.raises(ArgumentError, match=cause):
        pointwise_layer(**fields)


def test_a_record_with_no_gate_is_a_plain_layer():
    assert pointwise_layer(gate=False) == pointwise_layer()
