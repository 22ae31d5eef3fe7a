"""TF32 operands are rounded to nearest, in the compiled code of every form of the GEMMs."""

import math
import random

import pytest
import torch

from tconv.hardware.device import target
from tconv.launch import triton_api
from tconv.launch.family import Candidate
from tconv.launch.plan import Plan, launches_for
from tconv.ops import task_of
from tconv.ops.conv import expected
from tests.kernels.contract import CASES, family_named, own_launch, problems
from tests.oracle import Case
from tests.tasks import CPU, FAMILIES

GROUPED = Case((2, 32, 12, 12), (128, 16, 3, 3), padding=1, groups=2, bias=False)
UPSAMPLING = Case((2, 24, 8, 8), (24, 12, 3, 3), "conv_transpose", stride=2, bias=False, layout="contiguous")
NARROW = Case((2, 32, 200), (32, 4, 5), padding=2, groups=8, bias=False, layout="contiguous")
VOLUME = Case((1, 12, 6, 7, 8), (20, 6, 3, 2, 3), dilation=(1, 2, 1), groups=2, bias=False)
KINDS = ["fprop", "dgrad", "wgrad"]
TILE = {"block_m", "block_n", "block_k", "warps", "stages", "programs_per_sm"}


def pass_of(case, kind):
    (problem,) = (own._replace(tf32=True) for own in problems(case) if own.kind == kind)
    return problem, family_named("gemm_wgrad" if kind == "wgrad" else "gemm_gather")


def run(problem, family, config, way, change=lambda tensor: None):
    """The result, and its value in float64. `change` may edit each operand."""
    inputs = task_of(problem).make_inputs(CPU)
    for operand in inputs[:2]:
        change(operand)
    ((name, got),) = Plan(problem, Candidate(family, config), target(way), CPU).trial(inputs).items()
    wanted = torch.full_like(got, math.nan, dtype=torch.float64)
    for own, values, part, *_ in expected.of_problem(problem, *inputs):
        assert own == name
        wanted[part] = values
    return got.double(), wanted


def scale_error(got, wanted):
    return float((got * wanted).sum() / wanted.square().sum() - 1)


@pytest.mark.ptx
@pytest.mark.parametrize("way", ["sm_80", pytest.param("sm_90", marks=pytest.mark.oldest)])
@pytest.mark.parametrize("kind", KINDS)
def test_a_result_is_not_scaled_and_non_finite_values_stay(kind, way, launched, ptx_runs):
    problem, family = pass_of(GROUPED, kind)
    config = family.default(problem, target(way))
    got, wanted = run(problem, family, config, way)
    assert abs(scale_error(got, wanted)) < 5e-5
    assert 1e-4 < (got - wanted).norm() / wanted.norm() < 4e-4, "the noise is that of TF32"

    def spoil(operand):
        # Adding half a unit to the bits of these NaNs would carry into the sign, and leave a zero.
        for channel, bits in enumerate([0x7FFFFFFF, -1, 0x7F800000, 0xFF800000 - 2**32]):
            if operand.shape != problem.shape("w"):
                operand.view(torch.int32)[1, channel, 1 + 3 * channel, 5] = bits

    got, wanted = run(problem, family, config, way, spoil)
    assert wanted.isnan().any() and wanted.isinf().any() and wanted.isfinite().any()
    torch.testing.assert_close(got, wanted, rtol=0.01, atol=0.01, equal_nan=True)
    assert [run.kernel.name for run in ptx_runs].count(family.name) == 2


@pytest.mark.ptx
@pytest.mark.slow
@pytest.mark.parametrize("way", ["sm_80", "sm_90"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("case", [UPSAMPLING, NARROW, VOLUME], ids=["upsampling", "narrow", "volume"])
def test_no_form_is_scaled(case, kind, way, launched, ptx_runs):
    problem, family = pass_of(case, kind)
    space = family.space(problem, target(way))
    shuffled = random.Random(0).sample(space, len(space))
    forms = {tuple(item for item in config.items() if item[0] not in TILE): config for config in shuffled}
    for config in forms.values():
        assert abs(scale_error(*run(problem, family, config, way))) < 1e-4, config
    assert [run.kernel.name for run in ptx_runs].count(family.name) == len(forms)


@pytest.mark.oldest
@pytest.mark.parametrize("kind", ["fprop", "wgrad"])
def test_the_interpreter_multiplies_in_float32(kind, launched):
    problem, family = pass_of(VOLUME, kind)
    got, wanted = run(problem, family, family.default(problem, target("sm_90")), "sm_90")
    assert (got - wanted).norm() / wanted.norm() < 1e-6
    assert own_launch(family, launched[0].launches)


def test_only_the_gemms_give_float32_to_a_dot():
    every = [own._replace(tf32=True) for case in CASES.values() for own in problems(case, dtype="float32")]
    sm = target("sm_90")
    with_dots = {
        family.name
        for family in FAMILIES
        for problem in filter(family.supports, every)
        for launch in launches_for(problem, Candidate(family, family.space(problem, sm)[0]), sm)
        if launch.dot_multiply_adds
    }
    assert with_dots == {"gemm_gather", "gemm_wgrad"}


@pytest.mark.oldest
@pytest.mark.parametrize(
    "device", [target("gfx942"), target("sm_80")._replace(arch="sm_75")], ids=lambda device: device.arch
)
def test_a_gpu_without_tf32_compiles_no_rounding(device):
    problem, family = pass_of(NARROW, "fprop")
    launches = launches_for(problem, Candidate(family, family.space(problem, device)[0]), device)
    code = triton_api.compile_launch(own_launch(family, launches), device).asm
    assert "cvt.rna" not in code["amdgcn" if device.is_amd else "ptx"]


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_86", "sm_90", "sm_100"])
@pytest.mark.parametrize("stages", [2, 3, 4])
@pytest.mark.parametrize("kind", ["fprop", "wgrad"])
def test_the_rounded_copy_leaves_the_largest_tiles_within_shared_memory(kind, stages, arch):
    problem, family = pass_of(Case((8, 512, 16, 16), (512, 256, 3, 3), padding=1, groups=2), kind)
    space = [config for config in family.space(problem, target(arch)) if config["stages"] == stages]
    config = max(space, key=lambda own: (own["block_m"] + own["block_n"]) * own["block_k"])
    launch = own_launch(family, launches_for(problem, Candidate(family, config), target(arch)))
    assert triton_api.compile_launch(launch, target(arch)).metadata.shared <= target(arch).shared_bytes


@pytest.mark.ptx
@pytest.mark.parametrize("way", ["sm_90"])
@pytest.mark.parametrize("kind", ["fprop", "wgrad"])
@pytest.mark.parametrize(
    "case",
    [
        Case((1, 2, 40), (32, 1, 5), groups=2, bias=False),
        Case((1, 8, 20), (8, 8, 3), "conv_transpose", dilation=2, output_padding=1, bias=False),
    ],
    ids=["depthwise", "wide output padding"],
)
def test_a_layer_that_torch_runs_without_cudnn_keeps_float32(case, kind, way, launched, ptx_runs):
    problem, family = pass_of(case, kind)
    got, wanted = run(problem, family, family.default(problem, target(way)), way)
    assert (got - wanted).norm() / wanted.norm() < 1e-6
    assert family.name in [own.kernel.name for own in ptx_runs]
