"""Executes every kernel's compiled PTX, and compares it with float64."""

import dataclasses
import random

import pytest
import torch

from tconv.hardware.device import target
from tests.kernels.contract import CASES, check_family, family_named, own_launch, pairs, problems, sample_case
from tests.kernels.pipelines import PIPELINES, require_right
from tests.oracle import ACTIVATIONS, Case, check
from tests.tasks import FAMILIES

pytestmark = pytest.mark.ptx

ONE_PASS = "depthwise_backward"
ARCHS = ["sm_80", "sm_90"]
each_arch = pytest.mark.parametrize("way", ARCHS)


def names(ptx_runs):
    return [run.kernel.name for run in ptx_runs]


def trips(run):
    """The most times that a statement of a loop ran, for each time that the kernel's first one did."""
    return max(run.table[loop[-1], 0] for loop in run.kernel.loops) / run.table[0, 0]


@each_arch
@pytest.mark.parametrize(
    ("family", "bias", "activation"),
    [
        pytest.param(family.name, bias, activation, marks=marks)
        for family in FAMILIES
        for bias, activation, marks in [
            (False, None, pytest.mark.oldest),
            (True, None, pytest.mark.oldest if "wgrad" in family.name else ()),
            (False, "relu", ()),
            (True, "silu", pytest.mark.oldest),
        ]
        if not (activation and "wgrad" in family.name)  # Only a forward pass activates.
        if family.name != ONE_PASS  # tests/causal runs it.
    ],
)
def test_each_family(family, bias, activation, way, launched, ptx_runs):
    case = dataclasses.replace(sample_case(family), bias=bias, activation=activation)
    family = family_named(family)
    for problem in filter(family.supports, problems(case)):
        require_right(problem, family, family.default(problem, target(way)), way)
    assert names(ptx_runs).count(family.name) == len(launched) > 0
    assert (launched[0].problem.bias, bool(launched[0].problem.activation)) == (bias, bool(activation))


@pytest.mark.parametrize("way", ["sm_80", pytest.param("sm_90", marks=pytest.mark.oldest)])
@pytest.mark.parametrize("name", PIPELINES)
def test_no_copy_overtakes_a_dot_at_any_number_of_stages(name, way, launched, ptx_runs):
    pipeline = PIPELINES[name]
    family = family_named(pipeline.family)
    assert pipeline.problem.bias
    for config in pipeline.configs(family, way):
        ptx_runs.clear()
        require_right(pipeline.problem, family, config, way)
        (run,) = (run for run in ptx_runs if run.kernel.name == family.name)
        opcodes = {".".join(opcode.split(".")[:2]) for opcode in run.kernel.opcodes}
        assert "cp.async" in opcodes
        assert ("wgmma.mma_async" in opcodes) == (pipeline.asynchronous and way == "sm_90")
        assert trips(run) > config["stages"]


def test_every_family_with_stages_has_a_pipeline():
    staged = {
        family.name
        for family in FAMILIES
        for problem in problems(sample_case(family.name))
        if family.supports(problem) and "stages" in family.default(problem, target("sm_90"))
    }
    assert staged == {pipeline.family for pipeline in PIPELINES.values()}


@each_arch
@pytest.mark.parametrize(
    ("activation", "layout"),
    [
        pytest.param(
            activation, layout, marks=pytest.mark.oldest if activation == "prelu" else pytest.mark.slow
        )
        for activation in ACTIVATIONS
        for layout in ("contiguous", "channels_last")
    ],
)
def test_an_activations_gradient(activation, layout, device, triton_backend, differentiated, ptx_runs):
    # A transposed layer's wgrad does not sum the bias, so this kernel does.
    case = Case((2, 8, 24), (8, 1, 2), "conv_transpose", groups=8, dtype="bfloat16", layout=layout)
    check(dataclasses.replace(case, activation=activation), device)
    assert len(differentiated) == 1
    assert names(ptx_runs)[names(ptx_runs).index("activation_gradient") + 1] == "reduce_splits"


@each_arch
@pytest.mark.parametrize(
    ("family", "case", "form", "kernels"),
    [
        ("gemm_gather", "unet_nchw", {"convert": 1, "repack": 1}, ["relayout", "relayout", "gemm_gather"]),
        ("gemm_wgrad", "narrow_1d", {"convert_x": 1, "pack": 2}, ["relayout", "gemm_wgrad", "reduce_splits"]),
    ],
)
@pytest.mark.oldest
def test_copies_and_reductions(family, case, form, kernels, way, launched, ptx_runs):
    family = family_named(family)
    problem = next(filter(family.supports, problems(CASES[case])))
    config = next(row for row in family.space(problem, target(way)) if form.items() <= row.items())
    require_right(problem, family, config, way)
    assert names(ptx_runs) == kernels


@each_arch
@pytest.mark.parametrize(("stride", "dilation"), [((1, 4), (1, 2)), ((4, 4), (2, 2)), ((1, 4), (1, 1))])
@pytest.mark.oldest
def test_a_phase_that_no_tap_reaches_gets_only_the_bias(stride, dilation, way, launched, ptx_runs):
    # Its loop makes no trip, but a pipelined loop works out its first addresses before it knows that.
    case = Case((2, 8, 5, 6), (8, 16, 3, 3), "conv_transpose", stride=stride, dilation=dilation)
    family, problem = family_named("gemm_gather"), problems(case, dtype="float16")[0]
    config = next(row for row in family.space(problem, target(way)) if not (row["fold"] or row["repack"]))
    require_right(problem, family, config, way)
    assert names(ptx_runs) == ["gemm_gather"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "case", "way"),
    [(*pair, ARCHS[number % 2]) for number, pair in enumerate(pairs(CASES)) if pair[0] != ONE_PASS],
)
def test_sampled_configs_on_each_case(family, case, way, launched, ptx_runs):
    sampler, family = random.Random(family + case + way), family_named(family)
    case = dataclasses.replace(CASES[case], activation=sampler.choice([None, *ACTIVATIONS]))
    for problem in filter(family.supports, problems(case)):
        problem = problem._replace(tf32=problem.dtype == torch.float32 and sampler.random() < 0.5)
        require_right(problem, family, sampler.choice(family.space(problem, target(way))), way)
        assert own_launch(family, launched[-1].launches)
    assert family.name in names(ptx_runs)


@pytest.mark.slow
@each_arch
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("activation", [None, "silu"])
def test_sampled_configs_of_the_one_pass_backward(activation, seed, device, launched, ptx_runs):
    case = dataclasses.replace(sample_case(ONE_PASS), activation=activation)
    assert check_family(family_named(ONE_PASS), case, device, launched, seed)
    assert ONE_PASS in names(ptx_runs)


@pytest.mark.slow
@each_arch
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", PIPELINES)
def test_sampled_configs_of_each_pipeline(name, seed, way, launched, ptx_runs):
    family, problem = family_named(PIPELINES[name].family), PIPELINES[name].problem
    config = random.Random(f"{name} {seed} {way}").choice(family.space(problem, target(way)))
    require_right(problem, family, config, way)
    assert family.name in names(ptx_runs)
