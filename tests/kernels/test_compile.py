"""What only the compiler and the launch description can show."""

import random
import re

import pytest

from tconv.device import target
from tconv.kernels import FAMILIES, families_for, triton_api
from tconv.kernels.family import Choice
from tconv.kernels.launch import WORKSPACE
from tconv.kernels.plan import launches_for
from tconv.tuning.estimate import estimate
from tests.kernels.contract import CASES, family_named, pairs, problems
from tests.oracle import Case

ARCHS = ["sm_80", "sm_90", "sm_100", "gfx942"]
SM_90 = target("sm_90")


def default_launches(family, problem, device=SM_90):
    return launches_for(problem, Choice(family, family.default(problem, device)), device)


def supported(family, case, **changes):
    return [problem for problem in problems(case, **changes) if family.supports(problem)]


def case_for(family):
    """The last 16-bit case that the family supports."""
    names = [name for owner, name in pairs(CASES) if owner == family.name and "16" in CASES[name].dtype]
    return CASES[names[-1]]


def assert_compiles(family, case, arch, **changes):
    for problem in supported(family, case, **changes):
        figures = estimate(problem, Choice(family, family.default(problem, target(arch))), target(arch))
        assert figures.instructions > 0
        assert figures.shared_bytes <= target(arch).shared_bytes


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
def test_default_config_compiles_for_each_target(family, arch):
    assert_compiles(family, case_for(family), arch)


@pytest.mark.slow
@pytest.mark.parametrize("arch", [arch for arch in ARCHS if arch != "sm_90"])
@pytest.mark.parametrize(("family", "case"), pairs(CASES))
def test_every_case_compiles_for_each_target(family, case, arch):
    assert_compiles(family_named(family), CASES[case], arch)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
def test_a_sample_of_each_space_compiles(family):
    problem = supported(family, case_for(family))[0]
    space = family.space(problem, SM_90)
    for config in random.Random(0).sample(space, min(len(space), 12)):
        assert estimate(problem, Choice(family, config), SM_90).bound_us > 0


@pytest.mark.parametrize("name", ["gemm_gather", "gemm_wgrad"])
def test_wide_groups_reach_the_tensor_cores_through_async_vector_loads(name):
    case = Case((64, 512, 28, 28), (512, 256, 3, 3), bias=False, padding=1, groups=2, dtype="bfloat16")
    for problem in supported(family_named(name), case):
        listing = triton_api.disassemble(
            triton_api.compile_launch(default_launches(family_named(name), problem)[0], SM_90)
        )
        assert "HGMMA" in listing
        assert set(re.findall(r"LDG(?:STS)?\.\S+", listing)) == {"LDGSTS.E.BYPASS.128"}
        assert not re.search(r"\b(ATOM|RED)G?\.|STL", listing)


def test_the_depthwise_tile_stays_in_registers():
    case = Case((64, 96, 56, 56), (96, 1, 3, 3), bias=False, stride=2, padding=1, groups=96, dtype="bfloat16")
    family = family_named("depthwise_tile")
    for problem in supported(family, case):
        listing = triton_api.disassemble(
            triton_api.compile_launch(default_launches(family, problem)[0], SM_90)
        )
        assert not re.search(r"\b(LDS|STS|BAR|SHFL|STL)\b", listing)
        assert set(re.findall(r"(?:LDG|STG)\.\S+", listing)) <= {
            "LDG.E.64",
            "STG.E.64",
            "LDG.E.128",
            "STG.E.128",
        }


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("width", [1, 16])
def test_a_new_batch_or_length_reuses_the_binary(width, layout):
    case = Case((0, 0, 0), (32, width, 4), padding=3, groups=32 // width, dtype="bfloat16", layout=layout)
    binaries = {}
    for batch, length in [(2, 2001), (1, 4096), (16, 1023), (17, 2048), (3, 1600)]:
        for problem in problems(case, input=(batch, 32, length))[:2]:
            launches = default_launches(families_for(problem)[0], problem)
            binaries.setdefault(problem.kind, set()).add(triton_api.compile_launch(launches[0], SM_90).hash)
    assert [len(hashes) for hashes in binaries.values()] == [1, 1]


@pytest.mark.parametrize(
    "case",
    [
        Case((2, 100_000, 9, 9), (100_000, 1, 3, 3), groups=100_000),
        Case((100_000, 8, 9, 9), (8, 1, 3, 3), groups=8, layout="contiguous"),
        Case((100_000, 8, 9), (8, 4, 3), "conv_transpose", stride=2),
        Case((2, 400_000, 9, 9), (400_000, 4, 3, 3), groups=100_000),
    ],
)
def test_grids_and_workspaces_stay_within_limits(case):
    for problem in problems(case):
        room = max(4 * sum(problem.layout(role).span(problem.shape(role)) for role in "xy"), 32 * 2**20)
        for family in families_for(problem):
            for config in family.space(problem, SM_90):
                for launch in launches_for(problem, Choice(family, config), SM_90):
                    # One axis, the only one on which CUDA allows more than 65,535.
                    assert type(launch.programs) is int
                    assert 1 <= launch.programs < 2**31
                    assert launch.warps * 32 <= 1024
                    assert all(4 * b.elements <= room for b in launch.buffers if b and b.slot == WORKSPACE)


@pytest.mark.parametrize(("family", "case"), pairs(CASES))
def test_the_space_does_not_depend_on_batch_or_size(family, case):
    family, case = family_named(family), CASES[case]
    larger = (case.input[0] * 37, case.input[1], *(size * 5 + 3 for size in case.input[2:]))
    for small, large in zip(problems(case), problems(case, input=larger), strict=True):
        if family.supports(small):
            assert family.space(small, SM_90) == family.space(large, SM_90)
