"""One suite for every family, in the interpreter or, with --device cuda, on a GPU."""

import dataclasses
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tconv.device import target
from tconv.kernels import FAMILIES, triton_api
from tests.kernels.contract import (
    CASES,
    EDGE_CASES,
    check_family,
    edge_case,
    family_named,
    only,
    pairs,
    sample_case,
)
from tests.oracle import Case, answers, assert_right, check
from tests.strategies import cases

pytestmark = pytest.mark.kernel

EDGES = {record["name"]: edge_case(record) for record in EDGE_CASES if record["expect"] == "match"}
NON_EMPTY_EDGES = {name: case for name, case in EDGES.items() if case.input[0]}
TWISTS = ("strided_input", "offset_input", "expanded_grad", "permuted_weight", "nan_in_one_group")
QUICK_FAR_AXES = [("input", 0), ("weight", 0), ("gradient", -1)]
FAMILY_NAMES = [family.name for family in FAMILIES]


def assert_compiled(family, launched):
    """The interpreter and the compiler accept different programs."""
    launches = [launch for plan in launched if plan.choice.family.name == family for launch in plan.launches]
    assert all(triton_api.compile_launch(launch, target("sm_90")).kernel for launch in launches)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("family", "case"), pairs(CASES))
def test_default_config_is_right(family, case, compiled, device, launched):
    assert check_family(family_named(family), CASES[case], device, launched)
    if compiled:
        assert_compiled(family, launched)


@pytest.mark.parametrize(
    "seed", [1, pytest.param(2, marks=pytest.mark.slow), pytest.param(3, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(("family", "case"), pairs(CASES))
def test_other_configs_are_right(family, case, seed, device, launched):
    assert check_family(family_named(family), CASES[case], device, launched, seed)


@pytest.mark.parametrize(("family", "case"), pairs(NON_EMPTY_EDGES))
def test_edge_cases(family, case, device, launched):
    assert check_family(family_named(family), EDGES[case], device, launched)


@pytest.mark.parametrize("twist", TWISTS)
@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_awkward_tensors(family, twist, device, launched):
    case = dataclasses.replace(sample_case(family), twist=twist)
    assert check_family(family_named(family), case, device, launched)


@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_a_non_finite_gradient_reaches_only_the_cells_under_its_window(family, device, launched):
    case = sample_case(family)
    tensors = case.tensors(device)
    with only(family_named(family)):
        output = case.run(*tensors)
        gradient = case.gradient_for(output)
        gradient[(1, 1) + (0,) * case.rank] = math.inf
        (input_gradient,) = torch.autograd.grad(output, tensors[0], gradient)
    assert_right(input_gradient, answers(case, tensors, gradient)[1])
    assert all(
        plan.choice.family.name == family for plan in launched if family_named(family).supports(plan.problem)
    )
    assert len(launched) == 3


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_a_non_finite_corner_reaches_only_its_own_taps(family, value, device, launched):
    # The last cell misses the first taps, whatever a partial tile reads, and zeros in a matrix leak it.
    case = sample_case(family)
    tensors = case.tensors(device)
    tensors[0].data[(1, 1) + (-1,) * case.rank] = value
    for seed in (None, 1, 2):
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
    assert family in [plan.choice.family.name for plan in launched]
    assert all(map(torch.equal, *runs))


def test_tf32_follows_torchs_setting(device, launched, triton_backend):
    case = Case((2, 32, 6, 6), (32, 16, 3, 3), groups=2)
    check(case, device)
    torch.backends.cudnn.conv.fp32_precision = "tf32"
    check(case, device, product_error=2**-9)
    assert [plan.problem.tf32 for plan in launched] == [False] * 3 + [True] * 3
    compiled = [triton_api.compile_launch(plan.launches[0], target("sm_90")) for plan in launched]
    assert [".tf32" in binary.asm["ptx"] for binary in compiled] == [False] * 3 + [True] * 3


@pytest.mark.parametrize(
    ("examples", "compiled"),
    [
        (12, False),
        pytest.param(60, False, marks=pytest.mark.slow),
        pytest.param(5, True, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_random_problems(family, examples, compiled, device, launched):
    @settings(max_examples=examples)
    @given(cases().filter(lambda case: (family, "") in pairs({"": case})), st.none() | st.integers(0, 1000))
    def run(case, seed):
        assert check_family(family_named(family), case, device, launched, seed)
        if compiled:
            assert_compiled(family, launched)

    run()
