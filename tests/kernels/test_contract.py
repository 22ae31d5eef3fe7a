"""One suite for every family, in the interpreter or, with --device cuda, on a GPU."""

import dataclasses
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tconv.device import target
from tconv.kernels import FAMILIES, triton_api
from tests.kernels.contract import CASES, EDGE_CASES, check_family, edge_case, family_named, only, pairs
from tests.oracle import Case, check

pytestmark = pytest.mark.kernel

EDGES = {record["name"]: edge_case(record) for record in EDGE_CASES if record["expect"] == "match"}
NON_EMPTY_EDGES = {name: case for name, case in EDGES.items() if case.input[0]}
TWISTS = ("strided_input", "offset_input", "expanded_grad", "permuted_weight", "nan_in_one_group")
FAMILY_NAMES = [family.name for family in FAMILIES]


def sample_case(family):
    """The last listed case that the family supports, which for a general family is no depthwise one."""
    return CASES[[name for owner, name in pairs(CASES) if owner == family][-1]]


@pytest.mark.parametrize(("family", "case"), pairs(CASES))
def test_default_config_is_right_and_compiles(family, case, device, launched):
    assert check_family(family_named(family), CASES[case], device, launched)
    if device.type == "cpu":
        for plan in (plan for plan in launched if plan.choice.family.name == family):
            assert all(triton_api.compile_launch(launch, target("sm_90")).kernel for launch in plan.launches)


@pytest.mark.parametrize("seed", [1, 2, 3])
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


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_a_non_finite_corner_reaches_only_its_own_taps(family, value, device, launched):
    # Without padding the last cell meets the last tap alone, whatever a partial tile reads.
    case = Case((2, 8, 7, 11), (8, 1, 3, 3), groups=8)
    tensors = case.tensors(device)
    tensors[0].data[1, 3, -1, -1] = value
    for seed in (None, 1, 2):
        assert check_family(family_named(family), case, device, launched, seed, tensors=tensors)


@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize("operand", ["input", "weight", "gradient"])
@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_offsets_past_32_bits(family, operand, axis, device, launched, monkeypatch):
    def far_apart(tensor):
        # Three cells with a stride of 2**30: the storage between them is never touched.
        strides = [*tensor.contiguous().stride()]
        strides[axis] = 2**30
        storage = tensor.new_empty(2**30 * (tensor.shape[axis] - 1) + tensor.numel())
        return storage.as_strided(tensor.shape, strides).copy_(tensor.detach())

    case = Case((3, 3, 3, 3), (3, 1, 3, 3), padding=1, groups=3, dtype="float16")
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
    assert family in launched.kernels
    assert all(map(torch.equal, *runs))


def test_tf32_follows_torchs_setting(device, launched, triton_backend):
    case = Case((2, 32, 6, 6), (32, 16, 3, 3), groups=2)
    check(case, device)
    torch.backends.cudnn.conv.fp32_precision = "tf32"
    check(case, device, product_error=2**-9)
    assert [plan.problem.tf32 for plan in launched] == [False] * 3 + [True] * 3
    compiled = [triton_api.compile_launch(plan.launches[0], target("sm_90")) for plan in launched]
    assert [".tf32" in binary.asm["ptx"] for binary in compiled] == [False] * 3 + [True] * 3


@st.composite
def cases(draw):
    rank, transposed = draw(st.integers(1, 3)), draw(st.booleans())

    def each(low, high):
        return [draw(st.integers(low, high)) for _ in range(rank)]

    if draw(st.booleans()):
        groups, in_width, out_width = draw(st.sampled_from([1, 2, 3, 4, 6, 8])), 1, 1
    else:
        groups, in_width, out_width = (
            draw(st.integers(1, 3)),
            *(draw(st.sampled_from([1, 2, 4, 5, 8, 16, 24])) for _ in "io"),
        )
    kernel, stride, dilation = each(1, 6 - rank), each(1, 5 - rank), each(1, 3)
    reach = [d * (k - 1) + 1 for k, d in zip(kernel, dilation, strict=True)]
    named = ["valid", "same"] if transposed else ["valid", "same", "causal"]
    padding = draw(st.sampled_from([*named, each(0, 3), list(zip(each(0, 3), each(0, 3), strict=True))]))
    # Large enough that the filter fits, and that cropping leaves something.
    size = [
        r + extra
        for r, extra in zip(
            [6] * rank if transposed and not isinstance(padding, str) else reach,
            each(1, (20, 6, 2)[rank - 1]),
            strict=True,
        )
    ]
    limits = [max(pair) for pair in zip(stride, dilation, strict=True)]
    extra = [draw(st.integers(0, limit - 1)) for limit in limits] if transposed and padding != "same" else 0
    weight = (groups * in_width, out_width) if transposed else (groups * out_width, in_width)
    return Case(
        (draw(st.integers(1, 4 - rank)), groups * in_width, *size),
        (*weight, *kernel),
        "conv_transpose" if transposed else "conv",
        draw(st.booleans()),
        stride,
        padding,
        dilation,
        groups,
        extra,
        draw(st.sampled_from(["float16", "bfloat16", "float32", "float64"])),
        draw(st.sampled_from(["contiguous", "channels_last"])),
        draw(st.sampled_from([None, None, *TWISTS[:4]])),
    )


@pytest.mark.parametrize("examples", [25, pytest.param(150, marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_random_problems(family, examples, device, launched):
    @settings(max_examples=examples)
    @given(cases().filter(lambda case: (family, "") in pairs({"": case})), st.none() | st.integers(0, 1000))
    def run(case, seed):
        assert check_family(family_named(family), case, device, launched, seed)

    run()
