"""What only the compiler and the launch description can show."""

import collections
import dataclasses
import itertools
import math
import random
import re
from pathlib import Path

import pytest

from tconv.hardware.device import target
from tconv.launch import triton_api
from tconv.launch.estimate import estimate, estimate_launch
from tconv.launch.family import Candidate
from tconv.launch.layout import Layout
from tconv.launch.plan import launches_for, scratch_of
from tconv.launch.sizes import next_power_of_2
from tconv.ops.conv.activation import Activation
from tconv.ops.conv.kernels import activation_gradient
from tconv.ops.conv.problem import ActivationGradient
from tconv.workloads import workload
from tests.kernels.contract import CASES, family_named, own_launch, pairs, problems, sample_case, works
from tests.oracle import ACTIVATIONS, Case
from tests.tasks import FAMILIES, default_candidate, families_for

OTHER_ARCHS = [
    pytest.param("gfx942", marks=pytest.mark.long),
    *(pytest.param(arch, marks=pytest.mark.slow) for arch in ("sm_80", "sm_89", "sm_100")),
]
CANDIDATE = Candidate(activation_gradient.FAMILY, {})
SM_90 = target("sm_90")


def default_launches(family, problem, device=SM_90):
    return launches_for(problem, Candidate(family, family.default(problem, device)), device)


def supported(family, case, **changes):
    return [problem for problem in works(case, **changes) if family.supports(problem)]


def assert_compiles(family, case, arch, **changes):
    for problem in supported(family, case, **changes)[-1:]:
        figures = estimate(problem, Candidate(family, family.default(problem, target(arch))), target(arch))
        assert figures.instructions > 0
        assert figures.shared_bytes <= target(arch).shared_bytes


@pytest.mark.parametrize("arch", [pytest.param("sm_90", marks=pytest.mark.slow), *OTHER_ARCHS])
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
def test_default_config_compiles_for_each_target(family, arch):
    assert_compiles(family, sample_case(family.name), arch)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_80", "sm_100", "gfx942"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["gemm_gather", "gemm_wgrad"])
def test_the_general_families_compile_in_every_dtype(name, dtype, arch):
    assert_compiles(family_named(name), sample_case(name), arch, dtype=dtype)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
def test_a_sample_of_each_space_compiles(family):
    problem = supported(family, sample_case(family.name))[0]
    space = family.space(problem, SM_90)
    for config in random.Random(0).sample(space, min(len(space), 5)):
        assert estimate(problem, Candidate(family, config), SM_90).bound_us > 0


@pytest.mark.parametrize("name", ["gemm_gather", "gemm_wgrad"])
def test_wide_groups_reach_the_tensor_cores_through_async_vector_loads(name):
    case = Case((64, 512, 28, 28), (512, 256, 3, 3), bias=False, padding=1, groups=2, dtype="bfloat16")
    for problem in supported(family_named(name), case):
        listing = triton_api.disassemble(
            triton_api.compile_launch(
                own_launch(family_named(name), default_launches(family_named(name), problem)), SM_90
            )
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


@pytest.mark.parametrize(
    ("width", "taps", "layout", "output_layout", "most"),
    [
        (16, 4, "contiguous", "contiguous", 4),
        (16, 4, "channels_last", "channels_last", 1),
        (1, 4, "channels_last", "channels_last", 1),
        (1, 4, "channels_last", "contiguous", 1),
        (1, 4, "contiguous", "contiguous", 3),
        (1, 12, "contiguous", "contiguous", 4),
        (1, 31, "contiguous", "contiguous", 4),
    ],
)
def test_a_new_batch_or_length_gives_few_new_binaries(width, taps, layout, output_layout, most):
    case = Case((), (32, width, taps), padding="causal", groups=32 // width, dtype="bfloat16", layout=layout)
    keys, stored = collections.defaultdict(set), {}
    for batch, length in zip(itertools.cycle([1, 2, 16, 17]), range(5000, 9000, 97)):
        for problem in problems(case, input=(batch, 32, length), output_layout=output_layout):
            # A GEMM's default follows the size, but one cache entry keeps its config for all.
            candidate = default_candidate(problem, SM_90)
            family, config = candidate if width == 1 else stored.setdefault(problem.kind, candidate)
            launch = own_launch(family, family.launches(problem, config, SM_90))
            keys[problem.kind].add(triton_api.specialisation(launch).key)
    assert max(map(len, keys.values())) <= most


@pytest.mark.parametrize(
    "case",
    [
        Case((2, 100_000, 9, 9), (100_000, 1, 3, 3), groups=100_000),
        Case((100_000, 8, 9, 9), (8, 1, 3, 3), groups=8, layout="contiguous"),
        Case((100_000, 8, 9), (8, 4, 3), "conv_transpose", stride=2),
        Case((64, 256, 56, 56), (256, 64, 3, 3), groups=4, dtype="bfloat16", layout="contiguous"),
        Case((64, 128, 56, 56), (128, 1, 31, 31), padding=15, groups=128, dtype="bfloat16"),
        Case(
            (512, 1024, 7, 7), (1024, 1, 13, 13), padding=6, groups=1024, dtype="float16", layout="contiguous"
        ),
        Case((128, 512, 14, 14), (1024, 512, 3, 3), bias=False, dtype="bfloat16", layout="contiguous"),
        Case((2, 400_000, 9, 9), (400_000, 4, 3, 3), groups=100_000),
    ],
)
def test_grids_and_workspaces_stay_within_limits(case):
    for problem in problems(case):
        room = max(problem.dtype.itemsize * sum(math.prod(problem.shape(role)) for role in "xy"), 32e6)
        for family in families_for(problem):
            space = family.space(problem, SM_90)
            for config in random.Random(0).sample(space, min(len(space), 200)):
                launches = launches_for(problem, Candidate(family, config), SM_90)
                # One axis, the only one on which CUDA allows more than 65,535.
                assert all(
                    type(launch.programs) is int and 1 <= launch.programs < 2**31 for launch in launches
                )
                assert all(launch.warps * 32 <= 1024 for launch in launches)
                own = scratch_of(problem, launches)
                assert (
                    problem.kind != "wgrad"
                    or sum(buffer.elements * buffer.dtype.itemsize for buffer in own) <= room
                )


@pytest.mark.parametrize("arch", [pytest.param("sm_90", marks=pytest.mark.long), *OTHER_ARCHS])
@pytest.mark.parametrize(
    "name", [family.name for family in FAMILIES if re.search("gemm|narrow|banded|plane", family.name)]
)
def test_16_bit_dots_run_on_tensor_cores(name, arch):
    family, device = family_named(name), target(arch)
    launch = own_launch(family, default_launches(family, supported(family, sample_case(name))[-1], device))
    assert launch.dot_multiply_adds > 0
    assert re.search(r"HG?MMA|v_mfma", triton_api.disassemble(triton_api.compile_launch(launch, device)))


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_100", "gfx942"])
@pytest.mark.parametrize("name", ["dw31_nchw", "g4_cl", "g256_cl", "hifigan_cl"])
def test_large_layers_fit_each_targets_shared_memory(name, arch):
    (layer,) = workload.read(Path(__file__).parents[2] / "kernels" / "reference_layers.json", name)
    for problem in map(layer.problem, ("forward", "weight_grad")):
        assert (
            estimate(problem, default_candidate(problem, target(arch)), target(arch)).shared_bytes
            <= target(arch).shared_bytes
        )


@pytest.mark.parametrize(("family", "case"), pairs(CASES))
def test_the_space_is_the_same_for_all_that_an_entry_serves(family, case):
    family, case = family_named(family), CASES[case]
    larger = (
        case.input[0] * 37,
        case.input[1],
        *(size * 5 + 3 if case.rank == 1 else size for size in case.input[2:]),
    )
    for small, large in zip(problems(case), problems(case, input=larger), strict=True):
        if small.geometry.rank > 1:
            sizes = tuple(map(next_power_of_2, small.geometry.x_size))
            large = large._replace(geometry=large.geometry._replace(x_size=sizes))
        if family.supports(small):
            assert family.space(small, SM_90) == family.space(large, SM_90)


def activated(case, activation, **changes):
    return problems(dataclasses.replace(case, activation=activation), **changes)[0]


@pytest.mark.parametrize(
    ("activation", "dtype", "arch"),
    [
        pytest.param(activation, dtype, arch, marks=marks)
        for activation in ACTIVATIONS
        for dtype, arch in [
            ("bfloat16", "sm_90"),
            ("float64", "sm_80"),
            ("float16", "gfx942"),
            ("float32", "sm_100"),
        ]
        for marks in [pytest.mark.oldest if arch == "sm_90" else pytest.mark.slow]
    ],
)
@pytest.mark.long
def test_each_activation_and_its_gradient_compile(activation, dtype, arch):
    problem = activated(Case((2, 8, 9), (8, 1, 2), groups=8, dtype=dtype), activation)
    launches = default_launches(family_named("depthwise_line"), problem, target(arch))
    launches += launches_for(ActivationGradient(problem, problem.y), CANDIDATE, target(arch))
    assert all(estimate_launch(launch, target(arch)).spill_bytes == 0 for launch in launches)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_an_activations_gradient_moves_vectors(layout):
    case = Case((32, 96, 56, 56), (96, 1, 3, 3), padding=1, groups=96, dtype="bfloat16", layout=layout)
    problem = activated(case, "silu")
    launch = launches_for(ActivationGradient(problem, problem.y), CANDIDATE, SM_90)[0]
    listing = triton_api.disassemble(triton_api.compile_launch(launch, SM_90))
    assert set(re.findall(r"LDG\.\S+", listing)) == {"LDG.E.128"}
    assert "STG.E.128" in listing
    assert estimate_launch(launch, SM_90).instructions < 25 * math.prod(case.input)


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("layout", "strides", "shared"),
    [
        ("contiguous", (600, 1, 120, 30, 6), True),
        ("channels_last", (600, 100, 20, 5, 1), False),
        ("channels_last", (0, 0, 0, 0, 0), True),
        ("contiguous", (2**32, 100, 20, 5, 1), False),
    ],
)
@pytest.mark.long
def test_an_activations_gradient_compiles_for_any_layout(layout, strides, shared):
    case = Case((2, 6, 5, 4, 5), (6, 1, 1, 1, 1), groups=6, dtype="float16", layout=layout)
    problem = activated(case, "prelu")._replace(activation=Activation("prelu", shared=shared))
    launches = launches_for(ActivationGradient(problem, Layout(strides, aligned=False)), CANDIDATE, SM_90)
    assert [estimate_launch(launch, SM_90).spill_bytes for launch in launches] == [0, 0, 0]
