"""The public functions' promises, which hold for every backend."""

import dataclasses
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from torch.utils._python_dispatch import TorchDispatchMode

import tconv
from tests.kernels.contract import EDGE_CASES, edge_case
from tests.oracle import Case, check, lay_out
from tests.strategies import cases


@pytest.fixture(params=["torch", pytest.param("triton", marks=pytest.mark.kernel)])
def backend(request, launched):
    """Runs a test on each backend, and holds it to having used kernels exactly when it should."""
    with tconv.options(backend=request.param):
        yield request.param
    assert bool(launched) == (request.param == "triton")


def by_name(expect):
    return [pytest.param(edge_case(r), id=r["name"]) for r in EDGE_CASES if r["expect"] == expect]


def test_stride_with_dilation_gives_65_cells(backend, device):
    case = Case((1, 2, 136, 136), (2, 1, 3, 3), stride=2, dilation=3, groups=2)
    assert check(case, device).shape == (1, 2, 65, 65)
    assert tconv.output_shape(case.input, case.weight, 2, 0, 3, 2) == (1, 2, 65, 65)


@pytest.mark.parametrize(
    ("size", "stride", "padding", "floor", "round", "ceil"),
    [
        (9, 2, 0, 4, 4, 4),
        (10, 2, 0, 4, 5, 5),
        (10, 3, 0, 3, 3, 4),
        (9, 3, 1, 3, 4, 4),
        (8, 4, "same", 2, 2, 2),
        (3, 5, 1, 1, 1, 2),
    ],
)
def test_rounding_counts_missing_cells_as_padding(size, stride, padding, floor, round, ceil, backend, device):
    tensors = x, w, bias = Case((2, 2, size), (2, 1, 3), groups=2, dtype="float64").tensors(device)
    before = 0 if padding == "same" else padding
    for rounding, cells in {"floor": floor, "round": round, "ceil": ceil}.items():
        ours = tconv.conv1d(x, w, bias, stride, padding, groups=2, rounding=rounding)
        theirs = F.conv1d(F.pad(x, (before, 9)), w, bias, stride, groups=2)[..., :cells]
        torch.testing.assert_close(
            *((y, torch.autograd.grad(y.sin().sum(), tensors)) for y in (ours, theirs))
        )
        assert tconv.output_shape(x.shape, w.shape, stride, padding, 1, 2, rounding=rounding) == (2, 2, cells)


def test_bad_rounding_is_named():
    with pytest.raises(ValueError, match='rounding \'up\' is not "floor", "round" or "ceil"'):
        tconv.output_shape((1, 1, 5), (1, 1, 3), rounding="up")
    with pytest.raises(ValueError, match="no meaning for a transposed"):
        tconv.output_shape((1, 1, 5), (1, 1, 3), transposed=True, rounding="ceil")


@pytest.mark.parametrize("case", by_name("match"))
def test_edge_cases_on_the_fallback(case, launched):
    # Torch's CPU kernels keep some 16-bit sums in 16 bits, so this checks our geometry in float64.
    check(dataclasses.replace(case, dtype="float64"), "cpu")
    assert not launched


@settings(max_examples=300)
@given(cases())
def test_random_problems_on_the_fallback(case):
    output = check(dataclasses.replace(case, dtype="float64"), "cpu")
    arguments = (case.stride, case.padding, case.dilation, case.groups)
    extras = {"transposed": case.transposed, "output_padding": case.output_padding}
    assert tconv.output_shape(case.input, case.weight, *arguments, **extras) == output.shape


@pytest.mark.parametrize("name", ["auto", "triton", "torch"])
@pytest.mark.parametrize("case", by_name("error"))
def test_impossible_edge_cases_are_refused(case, name):
    with tconv.options(backend=name), pytest.raises(ValueError, match=r"\[\d+, \d+") as caught:
        case.run(*case.tensors("cpu"))
    assert isinstance(caught.value, RuntimeError)


@pytest.mark.parametrize(
    ("function", "changes", "message"),
    [
        ("conv2d", {"input": torch.ones(5, 5)}, r"4 axes .* not input \[5, 5\]"),
        ("conv1d", {}, r"a 1D convolution"),
        ("conv2d", {"groups": 2}, r"has 4 channels, .* groups=2 expects 8"),
        ("conv2d", {"groups": 0}, r"groups must be at least 1, not 0"),
        ("conv2d", {"groups": 3}, r"groups=3 does not divide"),
        ("conv2d", {"stride": 0}, r"stride must be at least 1"),
        ("conv2d", {"stride": 1.5}, r"stride must hold whole numbers, not 1.5"),
        ("conv2d", {"dilation": (1, 1, 1)}, r"dilation \[1, 1, 1\] must have one value"),
        ("conv2d", {"dilation": 3}, r"spans \[7, 7\] cells, more than the \[5, 5\]"),
        ("conv2d", {"padding": -1}, r"padding must be at least 0"),
        ("conv2d", {"padding": "full"}, r"padding 'full' is not"),
        ("conv2d", {"padding": [(1, 2, 3), 0]}, r"not a \(before, after\) pair"),
        ("conv2d", {"bias": torch.ones(3)}, r"bias \[3\] .* 4 output channels"),
        (
            "conv2d",
            {"bias": torch.ones(4).double()},
            r"one dtype, not torch.float32, torch.float32, torch.float64",
        ),
        ("conv2d", {"weight": torch.ones(4, 4, 3, 3, device="meta")}, r"one device, not cpu, meta"),
        ("conv2d", {"input": torch.ones(1, 4, 0, 5), "padding": 2}, r"empty spatial axis"),
        ("conv_transpose2d", {"stride": 2, "output_padding": 2}, r"output_padding \[2, 2\] must be smaller"),
        ("conv_transpose2d", {"stride": 2, "output_size": (11, 13)}, r"between \[11, 11\] and \[12, 12\]"),
        ("conv_transpose2d", {"output_size": (2, 4, 7, 7)}, r"alone or after \[1, 4\]"),
        (
            "conv_transpose2d",
            {"stride": 2, "padding": "same", "output_padding": 1},
            r"output_padding must be 0",
        ),
    ],
)
def test_bad_arguments_name_their_cause(function, changes, message):
    arguments = {"input": torch.ones(1, 4, 5, 5), "weight": torch.ones(4, 4, 3, 3), **changes}
    with pytest.raises(ValueError, match=message) as caught:
        getattr(tconv, function)(**arguments)
    assert isinstance(caught.value, RuntimeError)


def test_a_flat_pair_in_1d_gets_a_hint():
    with pytest.raises(ValueError, match=r"nested: \[\(1, 2\)\]"):
        tconv.conv1d(torch.ones(1, 1, 5), torch.ones(1, 1, 3), padding=(1, 2))


def test_an_array_is_not_a_tensor():
    with pytest.raises(TypeError, match="weight must be a tensor, not ndarray"):
        tconv.conv1d(torch.ones(1, 1, 5), np.ones((1, 1, 3)))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"padding": "causal"}, [100, 210, 321, 432, 543]),
        ({"padding": [(1, 2)]}, [210, 321, 432, 543, 54, 5]),
        ({"padding": "same", "stride": 2}, [210, 432, 54]),
        ({"padding": "same", "stride": 3}, [321, 54]),
        ({"padding": "same", "stride": 5}, [321]),
        ({"padding": [np.int64(1)], "stride": np.int32(4)}, [210, 54]),
    ],
)
def test_padding_forms_give_these_values(arguments, expected, backend, device):
    x, w = torch.arange(1.0, 6, device=device), torch.tensor([1.0, 10, 100], device=device)
    assert tconv.conv1d(x.view(1, 1, 5), w.view(1, 1, 3), **arguments).flatten().tolist() == expected


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"padding": "same", "stride": 3}, [1.5, 10.5, 0.5, 2.5, 20.5, 0.5]),
        ({"padding": "same", "stride": 3, "output_size": [4]}, [1.5, 10.5, 0.5, 2.5]),
        ({"padding": [(1, 0)], "stride": 2}, [10.5, 2.5, 20.5]),
        ({"stride": 2, "output_size": (1, 1, 5)}, [1.5, 10.5, 2.5, 20.5, 0.5]),
    ],
)
def test_transposed_padding_forms_give_these_values(arguments, expected, backend, device):
    x, w, bias = (torch.tensor(values, device=device) for values in ([[[1.0, 2]]], [[[1.0, 10]]], [0.5]))
    assert tconv.conv_transpose1d(x, w, bias, **arguments).flatten().tolist() == expected


@pytest.mark.parametrize("name", ["conv", "conv_transpose"])
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(("input_last", "weight_last"), [(False, False), (True, False), (False, True)])
def test_the_output_has_torchs_cuda_layout(name, rank, input_last, weight_last, backend, device):
    x = lay_out(torch.randn(2, 4, *[4] * rank, device=device), input_last)
    w = lay_out(torch.randn(4, 2, *[2] * rank, device=device), weight_last)
    for keep_layout, last in [(False, weight_last or (rank > 1 and input_last)), (True, input_last)]:
        output = getattr(tconv, f"{name}{rank}d")(x, w, groups=2, keep_layout=keep_layout)
        assert output.stride() == lay_out(output, last).stride()
        torch.testing.assert_close(output, getattr(F, f"{name}{rank}d")(x, w, groups=2))


def test_unbatched_input_and_a_strided_bias(backend, device):
    x, w, bias = (torch.randn(shape, device=device) for shape in [(4, 6, 5), (4, 1, 3, 3), (8,)])
    expected = F.conv2d(x, w, bias[::2].contiguous(), groups=4)
    torch.testing.assert_close(tconv.conv2d(x, w, bias[::2], groups=4), expected)
    assert tconv.output_shape(x.shape, w.shape, groups=4) == expected.shape


@pytest.mark.parametrize("name", ["torch", "triton"])
@pytest.mark.parametrize("op", ["conv", "conv_transpose"])
def test_an_empty_batch_gives_zero_gradients(op, name, device):
    case = Case((0, 4, 5, 5), (4, 1, 3, 3), op, padding=[(0, 1), 1], groups=4)
    x, w, bias = case.tensors(device)
    with tconv.options(backend=name):
        output = case.run(x, w, bias)
    assert output.shape == (0, 4, 4 if op == "conv" else 6, 5)
    output.sum().backward()
    assert x.grad.shape == x.shape
    assert torch.equal(w.grad, torch.zeros_like(w))
    assert torch.equal(bias.grad, torch.zeros_like(bias))


@pytest.mark.parametrize("name", ["auto", "triton"])
def test_no_input_channels_give_what_torch_gives(name):
    x, w = torch.ones(2, 0, 5), torch.ones(3, 0, 2)
    with tconv.options(backend=name):
        assert tconv.conv1d(x, w).shape == F.conv1d(x, w).shape == tconv.output_shape(x.shape, w.shape)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_grad_functions_match_torchs(rank, backend, device):
    x = torch.randn(2, 4, *(7, 6, 5)[:rank], dtype=torch.float64, device=device, requires_grad=True)
    w = torch.randn(6, 2, *(3, 2, 2)[:rank], dtype=torch.float64, device=device, requires_grad=True)
    dy = torch.randn(tconv.output_shape(x.shape, w.shape, 2, 1, 2, 2), dtype=torch.float64, device=device)
    for name, operands, leaf in [("input", (x.shape, w), w), ("weight", (x, w.shape), x)]:
        ours, theirs = (
            getattr(module, f"conv{rank}d_{name}")(*operands, dy, 2, 1, 2, 2)
            for module in (tconv.grad, torch.nn.grad)
        )
        torch.testing.assert_close(ours, theirs)
        torch.testing.assert_close(
            *(torch.autograd.grad(value.square().sum(), leaf) for value in (ours, theirs))
        )


def test_grad_functions_take_uneven_padding(backend, device):
    case = Case(
        (2, 4, 9, 8), (4, 2, 4, 3), bias=False, stride=3, padding=[(2, 0), (0, 1)], groups=2, dtype="float64"
    )
    x, w = case.tensors(device)
    output = case.reference(x, w)
    dy = torch.randn_like(output)
    dx, dw = torch.autograd.grad(output, (x, w), dy)
    torch.testing.assert_close(tconv.grad.conv2d_input(x.shape, w, dy, 3, case.padding, 1, 2), dx)
    torch.testing.assert_close(tconv.grad.conv2d_weight(x, w.shape, dy, 3, case.padding, 1, 2), dw)


def test_a_gradient_of_the_wrong_shape_is_refused():
    with pytest.raises(ValueError, match=r"grad_output \[1, 1, 4\] must be \[1, 1, 3\]"):
        tconv.grad.conv1d_input((1, 1, 5), torch.ones(1, 1, 3), torch.ones(1, 1, 4))


def test_autocast_gives_low_precision_outputs_and_full_precision_gradients(backend, device):
    case = Case((2, 8, 6, 6), (8, 4, 3, 3), groups=2)
    tensors = case.tensors(device)
    with torch.autocast(device.type, torch.bfloat16):
        ours, theirs = case.run(*tensors), case.reference(*tensors)
        assert case.run(*(tensor.double() for tensor in tensors)).dtype == torch.float64
    assert ours.dtype == theirs.dtype == torch.bfloat16
    for got, expected in zip(*(torch.autograd.grad(y.sum(), tensors) for y in (ours, theirs)), strict=True):
        torch.testing.assert_close(got, expected, rtol=2**-6, atol=2**-4)


@pytest.mark.kernel
def test_the_triton_backend_calls_no_convolution_or_matmul_of_torchs(device, launched, triton_backend):
    seen = set()

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), named=None):
            seen.add(operator.overloadpacket.__name__)
            return operator(*arguments, **named or {})

    case = Case((2, 4, 6, 6), (4, 2, 3, 3), padding=[(2, 0), 1], groups=2)
    tensors = case.tensors(device)
    with Spy():
        torch.autograd.grad(case.run(*tensors).sum(), tensors)
    assert launched.kinds == ["fprop", "dgrad", "wgrad"]
    assert "new_empty_strided" in seen
    assert not [
        name for name in seen if any(word in name for word in ("conv", "mm", "im2col", "pad", "unfold"))
    ]


@pytest.mark.parametrize("dtype", [pytest.param(torch.complex64, marks=pytest.mark.cuda), torch.int64])
def test_other_dtypes_go_to_torch_or_are_refused(dtype, device, launched):
    """On a GPU, torch has no convolution of integers."""
    x, w = (5 * torch.randn(1, 2, 6)).to(device, dtype), (5 * torch.randn(2, 1, 3)).to(device, dtype)
    assert torch.equal(tconv.conv1d(x, w, groups=2), F.conv1d(x, w, groups=2))
    assert not launched
    with (
        tconv.options(backend="triton"),
        pytest.raises(RuntimeError, match=f"cannot serve tensors of {dtype}"),
    ):
        tconv.conv1d(x, w, groups=2)


def test_meta_tensors_get_torchs_shape_and_strides(triton_backend):
    x, w = lay_out(torch.empty(2, 4, 6, 6, device="meta"), True), torch.empty(4, 1, 3, 3, device="meta")
    assert tconv.conv2d(x, w, groups=4).stride() == F.conv2d(x, w, groups=4).stride()
    assert tconv.conv2d(x, w, groups=4, keep_layout=True).stride() == (64, 1, 16, 4)


@pytest.mark.cuda
def test_torch_func_goes_to_torch(device, launched):
    x, w = torch.randn(3, 1, 2, 6, device=device), torch.randn(2, 1, 3, device=device)
    ours, theirs = (
        torch.vmap(torch.func.grad(lambda w, x, f=f: f(x, w, groups=2).square().sum()), (None, 0))(w, x)
        for f in (tconv.conv1d, F.conv1d)
    )
    torch.testing.assert_close(ours, theirs)
    assert not launched


def test_the_fallback_loads_neither_triton_nor_optuna():
    script = """
import sys, torch, tconv
x = torch.ones(1, 1, 4, requires_grad=True)
tconv.conv1d(x, torch.ones(1, 1, 2)).sum().backward()
print(x.grad.tolist(), [name for name in ("triton", "optuna", "typer") if name in sys.modules])
"""
    assert (
        subprocess.check_output([sys.executable, "-c", script], text=True) == "[[[1.0, 2.0, 2.0, 1.0]]] []\n"
    )
