import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tconv
from tconv import compat
from tconv.launch.plan import Plan
from tests.compat.test_compat import (
    LAYERS,
    assert_same,
    both_formats,
    defined_conv,
    defined_transpose,
    in_format,
    named,
    randn,
)
from tests.compat.test_compat_matmul import TRANSPOSES, operands

pytestmark = pytest.mark.kernel

TENSORFLOW = json.loads((Path(__file__).parents[1] / "data" / "tensorflow_conv3d.json").read_text())["cases"]


@pytest.fixture
def seen(monkeypatch, launched):
    """For each plan that ran, the addresses of its two operands and of its result."""
    addresses, run = [], Plan.__call__

    def recorded(plan, first, second, *rest, **named):
        result = run(plan, first, second, *rest, **named)
        addresses.append((first.data_ptr(), second.data_ptr(), result[0].data_ptr()))
        return result

    monkeypatch.setattr(Plan, "__call__", recorded)
    return addresses


@both_formats
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("case", TENSORFLOW, ids=lambda case: f"{case['input']}-{case['filter']}")
def test_tensorflows_own_conv3d_values(case, dtype, last, device, triton_backend, launched):
    x, filter = (
        (torch.arange(1, math.prod(shape) + 1).view(shape).double() / math.prod(shape)).to(device, dtype)
        for shape in (case["input"], case["filter"])
    )
    geometry = (case["stride"], case["padding"].upper(), case["dilation"])
    y = compat.conv(in_format(x, 3, last), filter, *geometry, data_format="NDHWC" if last else "NCDHW")
    expected = torch.tensor(case["values"], dtype=torch.float64).view(case["output"])
    assert launched.kinds == ["fprop"] and y.dtype == dtype and y.is_contiguous()
    # All terms are positive. x, the filter and the result are each rounded once, and the sums are float32.
    error = 1.5 * torch.finfo(dtype).eps + 8 * torch.finfo(torch.float32).eps
    torch.testing.assert_close(y.cpu().double(), in_format(expected, 3, last), rtol=error, atol=0)


def same_stride_1(size):
    return [2, *[3] * (size - 2), 2]


def same_stride_2(size):
    return [1, 1, *[2, 1] * (size - 1)]


def valid_stride_2(size):
    return [*same_stride_2(size), 1]


@pytest.mark.parametrize(
    ("stride", "padding", "size", "taps", "corner", "most"),
    [
        (1, "SAME", (5, 6, 4), same_stride_1, 24, 81),
        (2, "SAME", (10, 12, 8), same_stride_2, 3, 24),
        (2, "VALID", (11, 13, 9), valid_stride_2, 3, 24),
    ],
)
def test_transposed_ones_count_their_taps(
    stride, padding, size, taps, corner, most, device, triton_backend, launched
):
    x, filter = torch.ones(2, 5, 6, 4, 3, device=device), torch.ones(3, 3, 3, 2, 3, device=device)
    y = compat.conv_transpose(x, filter, [2, *size, 2], [1, stride, stride, stride, 1], padding).cpu()
    counts = 3 * torch.einsum("d,h,w->dhw", *(torch.tensor(taps(cells)) for cells in (5, 6, 4))).float()
    assert launched.kinds == ["dgrad"]
    assert torch.equal(y, counts[None, ..., None].expand(2, *size, 2))
    assert (y[0, 0, 0, 0, 0], y[-1, -1, -1, -1, -1], y.max()) == (corner, corner, most)
    with tconv.options(backend="torch"):
        assert torch.equal(compat.conv_transpose(x, filter, strides=stride, padding=padding).cpu(), y)


@both_formats
@pytest.mark.parametrize("name", LAYERS)
def test_the_kernels_compute_each_pass_in_the_callers_memory(
    name, last, device, triton_backend, launched, seen
):
    x_shape, filter_shape, strides, padding, dilations, pairs = LAYERS[name]
    rank, x, filter = len(strides), randn(*x_shape, device=device), randn(*filter_shape, device=device)
    y = defined_conv(x, filter, strides, pairs, dilations)
    dy = torch.randn_like(y)
    dx, dfilter = torch.autograd.grad(y, (x, filter), dy)
    x, y, dx, dy = (in_format(tensor.contiguous(), rank, last) for tensor in (x, y, dx, dy))
    geometry = {"strides": strides, "padding": padding, "dilations": dilations}
    results = [
        compat.conv(x, filter, **geometry, data_format=named(rank, last)),
        compat.conv_backprop_input(x.shape, filter, dy, **geometry, data_format=named(rank, last)),
        compat.conv_backprop_filter(x, filter.shape, dy, **geometry, data_format=named(rank, last)),
    ]
    torch.testing.assert_close(results, [y, dx, dfilter])
    assert launched.kinds == ["fprop", "dgrad", "wgrad"]
    assert all(result.is_contiguous() for result in results)
    assert seen[0] == (x.data_ptr(), filter.data_ptr(), results[0].data_ptr())
    assert seen[1] == (dy.data_ptr(), filter.data_ptr(), results[1].data_ptr())
    assert seen[2][:2] == (x.data_ptr(), dy.data_ptr())


def test_the_backprops_are_differentiable_through_the_kernels(device, triton_backend, launched):
    x, filter, dy = (randn(*shape, device=device) for shape in ((1, 5, 4), (2, 2, 2), (1, 2, 2)))
    dx = compat.conv_backprop_input(x.shape, filter, dy, 2)
    assert_same(dx, defined_transpose(dy, filter, x.shape, [2], [(0, 0)]), (dy, filter))
    (expected,) = torch.autograd.grad(defined_conv(x, filter, [2], [(0, 0)]), filter, dy, create_graph=True)
    assert_same(compat.conv_backprop_filter(x, filter.shape, dy, 2), expected, (x, dy))
    assert launched.kinds == ["dgrad", "fprop", "wgrad", "wgrad", "dgrad", "fprop"]


@both_formats
@pytest.mark.parametrize("multiplier", [1, 2])
def test_depthwise_gives_each_channel_its_own_outputs(
    multiplier, last, device, triton_backend, launched, seen
):
    x, filter, bias = (
        randn(*s, device=device) for s in ((2, 4, 5, 3), (2, 2, 3, multiplier), [3 * multiplier])
    )
    given = in_format(x, 2, last)
    y = compat.depthwise_conv2d(
        given, filter, 2, "SAME", data_format=named(2, last), bias=bias, activation="relu6"
    )
    each = [defined_conv(x[..., [c]], filter[:, :, [c]], [2, 2], [(0, 0), (0, 1)]) for c in range(3)]
    assert launched.kernels == ["depthwise_tile"] and launched[0].problem.activation.name == "relu6"
    assert seen == [(given.data_ptr(), filter.data_ptr(), y.data_ptr())]
    assert_same(y, in_format(F.relu6(torch.cat(each, -1) + bias), 2, last), (x, filter, bias))


@both_formats
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (3, 0, 1, 2), (3, 2, 0, 1), (2, 3, 1, 0)], ids=str)
def test_the_filters_strides_never_cost_a_copy(order, last, device, triton_backend, launched, seen):
    x, filter = in_format(randn(1, 3, 3, 3, device=device), 2, last), randn(2, 2, 3, 3, device=device)
    turned = filter.permute(order).contiguous().permute(np.argsort(order).tolist())
    for function in (compat.conv, compat.conv_transpose):
        y = function(x, turned, data_format=named(2, last))
        assert y.is_contiguous() and seen[-1] == (x.data_ptr(), turned.data_ptr(), y.data_ptr())
        with tconv.options(backend="torch"):
            torch.testing.assert_close(y, function(x, filter, data_format=named(2, last)))
    assert launched.kinds == ["fprop", "dgrad"]


def test_an_input_is_read_where_it_lies(device, triton_backend, launched, seen):
    filter = randn(2, 2, 3, 2, device=device)
    sliced = randn(2, 4, 6, 5, device=device)[:, :, ::2, 1:4]
    permuted = randn(2, 3, 4, 3, device=device).movedim(1, -1)
    for x in (sliced, permuted):
        y = compat.conv(x, filter)
        assert y.is_contiguous() and seen[-1][0] == x.data_ptr()
        torch.testing.assert_close(y, defined_conv(x, filter, [1, 1], [(0, 0)] * 2))
    assert launched.kinds == ["fprop"] * 2


@pytest.mark.parametrize(("shape", "fused"), [((), True), ((3,), True), ((1, 3), True), ((4, 3), False)])
def test_a_slope_for_each_channel_is_fused(shape, fused, device, triton_backend, launched):
    x, filter, bias, slope = (randn(*s, device=device) for s in ((2, 5, 1), (2, 1, 3), (), shape))
    y = defined_conv(x, filter, [1], [(0, 0)]) + bias
    got = compat.conv(x, filter, bias=bias, activation="prelu", slope=slope)
    assert [plan.problem.activation is not None for plan in launched] == [fused]
    assert_same(got, torch.where(y > 0, y, slope * y), (bias, slope))


@pytest.mark.parametrize("transposes", TRANSPOSES, ids=str)
@pytest.mark.parametrize("batches", [((), ()), ((2, 2), ()), ((), (2,)), ((2, 2), (2, 2))], ids=str)
def test_the_kernels_multiply_in_the_callers_memory(
    batches, transposes, device, triton_backend, launched, seen
):
    a, b, product = operands(*batches, transposes, device=device)
    got = compat.matmul(a, b, *transposes)
    assert launched.kernels in (["gemm_gather"], ["gemm_wgrad"])
    ((*read, written),) = seen
    assert a.data_ptr() in read
    assert_same(got, product, (a, b))
    assert sorted(launched.kinds) == ["dgrad", "fprop", "wgrad"]
    # No pass reads two such stacks and writes a row-major result.
    assert b.data_ptr() in read or (all(batches) and all(transposes))
    if device.type == "cuda":  # There a float64 convolution is never channels-last, so its result is copied.
        got = compat.matmul(a.float(), b.float(), *transposes)
        written = seen[-1][-1]
    assert written == got.data_ptr()


@pytest.mark.parametrize(
    ("b_batch", "transposes", "bias_shape", "fused"),
    [
        *(((), transposes, (5,), True) for transposes in TRANSPOSES),
        ((), (False, False), (), True),
        ((), (False, False), (3, 1), False),
        ((2,), (False, False), (3, 1), True),
        ((2,), (True, False), (2, 1, 1), True),
        ((2,), (False, False), (5,), False),
    ],
)
def test_a_bias_along_the_channels_is_fused(
    b_batch, transposes, bias_shape, fused, device, triton_backend, launched
):
    a, b, product = operands((2,), b_batch, transposes, device=device)
    bias = randn(*bias_shape, device=device)
    got = compat.matmul(a, b, *transposes, bias=bias, activation="silu")
    assert [(plan.problem.bias, plan.problem.activation is not None) for plan in launched] == [(fused, fused)]
    assert_same(got, F.silu(product + bias), (bias,))
