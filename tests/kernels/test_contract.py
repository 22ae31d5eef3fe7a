"""One suite for every family, run as --device says: interpreted, as compiled PTX, or on a GPU."""

import dataclasses
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tconv.hardware.device import target
from tconv.launch import triton_api
from tests.kernels.contract import (
    CASES,
    EDGE_CASES,
    assert_compiled,
    assert_gradient_stays_in_place,
    check_family,
    edge_case,
    family_named,
    only,
    own_launch,
    pairs,
    sample_case,
    works,
)
from tests.oracle import ACTIVATIONS, Case, check
from tests.strategies import STYLES, cases
from tests.tasks import FAMILIES, families_for

pytestmark = pytest.mark.kernel

EDGES = {record["name"]: edge_case(record) for record in EDGE_CASES if record["expect"] == "match"}
NON_EMPTY_EDGES = {name: case for name, case in EDGES.items() if case.input[0]}
TWISTS = ("strided_input", "offset_input", "expanded_grad", "permuted_weight", "nan_in_one_group")
QUICK_FAR_AXES = [("input", 0), ("weight", 0), ("gradient", -1)]
FAMILY_NAMES = [family.name for family in FAMILIES]
FORWARD_FAMILY_NAMES = [name for name in FAMILY_NAMES if "wgrad" not in name and "backward" not in name]


def marked_pairs(cases):
    """The quick suite has a case with the families that are its defaults."""

    def defaults(case):
        return [
            next(own.name for own in families_for(problem) if own.suits(problem)) for problem in works(case)
        ]

    def is_slow(family, case):
        # The general families need a program for each group, which makes the interpreter slow on thin ones.
        is_thin = case.groups >= 12 or case.groups == case.input[1] > 2
        return family not in defaults(case) or ("gemm" in family and is_thin)

    return [
        pytest.param(family, name, marks=[pytest.mark.slow] * is_slow(family, cases[name]))
        for family, name in pairs(cases)
    ]


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("family", "case"), marked_pairs(CASES))
def test_default_config_is_right(family, case, compiled, device, launched):
    assert check_family(family_named(family), CASES[case], device, launched)
    if compiled:
        assert_compiled(family, launched)


@pytest.mark.oldest
@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_each_family_both_interprets_and_compiles(family, device, launched):
    case = dataclasses.replace(sample_case(family), activation="silu")
    assert check_family(family_named(family), case, device, launched)
    assert_compiled(family, launched)


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (2, 3))])
@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_several_configs_of_each_space_are_right(family, seed, device, launched):
    assert check_family(family_named(family), sample_case(family), device, launched, seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [4, 5])
@pytest.mark.parametrize(("family", "case"), pairs(CASES))
def test_other_configs_are_right(family, case, seed, device, launched):
    assert check_family(family_named(family), CASES[case], device, launched, seed)


@pytest.mark.parametrize(("family", "case"), marked_pairs(NON_EMPTY_EDGES))
def test_edge_cases(family, case, device, launched):
    assert check_family(family_named(family), EDGES[case], device, launched)


@pytest.mark.parametrize(
    ("family", "twist"),
    [
        pytest.param(family, twist, marks=[pytest.mark.slow] * ("banded" in family and "nan" in twist))
        for family in FAMILY_NAMES
        for twist in TWISTS
    ],
)
def test_awkward_tensors(family, twist, device, launched):
    case = dataclasses.replace(sample_case(family), twist=twist)
    assert check_family(family_named(family), case, device, launched)


@pytest.mark.parametrize(
    ("family", "activation", "compiled"),
    [
        # The epilogue is shared, so the quick suite has PReLU, which uses all of it, and one more.
        pytest.param(
            family, activation, compiled, marks=[] if is_quick and not compiled else pytest.mark.slow
        )
        for number, family in enumerate(FORWARD_FAMILY_NAMES)
        for activation in ACTIVATIONS
        for is_quick in [
            activation in ("prelu", [name for name in ACTIVATIONS if name != "prelu"][number % 8])
        ]
        for compiled in ([False, True] if is_quick else [False])
    ],
)
def test_activations(family, activation, compiled, device, launched):
    case = dataclasses.replace(sample_case(family), activation=activation)
    assert check_family(family_named(family), case, device, launched)
    assert launched[0].candidate.family.name == family
    assert [plan.problem.activation and plan.problem.activation.name for plan in launched] == [
        activation,
        None,
        None,
    ]
    if compiled:
        assert_compiled(family, launched)


@pytest.mark.parametrize("activation", ["relu", pytest.param("silu", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=[pytest.mark.slow] * ("banded" in name)) for name in FORWARD_FAMILY_NAMES],
)
def test_a_nan_survives_an_activation_and_stays_in_its_window(family, activation, device, launched):
    case = dataclasses.replace(sample_case(family), activation=activation, twist="nan_in_one_group")
    assert check_family(family_named(family), case, device, launched)


@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_a_non_finite_gradient_reaches_only_the_cells_under_its_window(family, device, launched):
    assert_gradient_stays_in_place(family, sample_case(family), device, launched)


@pytest.mark.parametrize(
    ("value", "seed"), [(math.inf, None), pytest.param(math.nan, 1, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_a_non_finite_corner_reaches_only_its_own_taps(family, value, seed, device, launched):
    # The last cell misses the first taps, whatever a partial tile reads, and zeros in a matrix leak it.
    case = sample_case(family)
    tensors = case.tensors(device)
    tensors[0].data[(-1, 1) + (-1,) * case.rank] = value
    assert check_family(family_named(family), case, device, launched, seed, tensors=tensors)


@pytest.mark.xdist_group("each takes 4 GiB of a GPU")
@pytest.mark.parametrize(
    ("operand", "axis"),
    [
        pytest.param(operand, axis, marks=[] if (operand, axis) in QUICK_FAR_AXES else pytest.mark.slow)
        for operand in ("input", "weight", "gradient")
        for axis in (0, 1, 2, -1)
    ],
)
@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_offsets_past_32_bits(family, operand, axis, device, launched, monkeypatch):
    def far_apart(tensor):
        # One axis spans 2**31 elements. The storage between its cells is never touched.
        strides = [*tensor.contiguous().stride()]
        strides[axis] = 2**31 // max(tensor.shape[axis] - 1, 1) + 1
        storage = tensor.new_empty(strides[axis] * (tensor.shape[axis] - 1) + tensor.numel())
        return storage.as_strided(tensor.shape, strides).copy_(tensor.detach())

    case = sample_case(family)
    tensors = case.tensors(device)
    if operand == "gradient":
        monkeypatch.setattr(Case, "gradient_for", lambda _, output: far_apart(torch.randn_like(output)))
    else:
        position = ["input", "weight"].index(operand)
        tensors[position] = far_apart(tensors[position]).requires_grad_()
    assert check_family(family_named(family), case, device, launched, tensors=tensors)


@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_the_same_config_gives_the_same_bits(family, device, launched):
    case = sample_case(family)
    tensors = case.tensors(device)
    with only(family_named(family)):
        outputs = [case.run(*tensors) for _ in range(2)]
        gradient = case.gradient_for(outputs[0])
        runs = [(output, *torch.autograd.grad(output, tensors, gradient)) for output in outputs]
    assert family in [plan.candidate.family.name for plan in launched]
    assert all(map(torch.equal, *runs))


def test_a_repacked_weight_is_not_kept(device, launched):
    case = CASES["unet_nchw"]
    tensors = case.tensors(device)
    with only(family_named("gemm_gather"), 1, {"repack": 1}), torch.no_grad():
        before = case.run(*tensors[:2])
        tensors[1].data.neg_()
        assert torch.equal(case.run(*tensors[:2]), -before)
    assert launched.kernels == ["relayout", "relayout"]


def test_tf32_follows_torchs_setting(device, launched, triton_backend):
    case = Case((2, 32, 6, 6), (32, 16, 3, 3), groups=2)
    check(case, device)
    torch.backends.cudnn.conv.fp32_precision = "tf32"
    check(case, device, product_error=2**-10)
    assert [plan.problem.tf32 for plan in launched] == [False] * 3 + [True] * 3
    compiled = [
        triton_api.compile_launch(own_launch(plan.candidate.family, plan.launches), target("sm_90"))
        for plan in launched
    ]
    assert [".tf32" in binary.asm["ptx"] for binary in compiled] == [False] * 3 + [True] * 3


@pytest.mark.parametrize(
    ("family", "examples", "compiled"),
    [
        ("gemm_gather", 8, False),
        ("gemm_wgrad", 8, False),
        *(pytest.param(family, 30, False, marks=pytest.mark.slow) for family in FAMILY_NAMES),
        *(pytest.param(family, 4, True, marks=pytest.mark.slow) for family in FAMILY_NAMES),
    ],
)
@pytest.mark.long
def test_random_problems(family, examples, compiled, device, launched):
    drawn = cases(["short line"] if family == "depthwise_backward" else STYLES)

    @settings(max_examples=examples)
    @given(drawn.filter(lambda case: (family, "") in pairs({"": case})), st.none() | st.integers(0, 1000))
    def run(case, seed):
        assert check_family(family_named(family), case, device, launched, seed)
        if compiled:
            assert_compiled(family, launched)

    run()
