import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tconv import compat

FIRST = {1: "NCW", 2: "NCHW", 3: "NCDHW"}
both_formats = pytest.mark.parametrize("last", [True, False], ids=["channels_last", "channels_first"])


def randn(*shape, device="cpu"):
    return torch.randn(shape, dtype=torch.float64).to(device).requires_grad_()


def in_format(tensor, rank, last):
    """A channels-last tensor in the format under test, dense in it."""
    return tensor if last else tensor.movedim(-1, -1 - rank).clone(memory_format=torch.contiguous_format)


def named(rank, last):
    return None if last else FIRST[rank]


def defined_conv(x, filter, strides, pairs, dilations=None):
    """TensorFlow's definition, one tap at a time, for channels-last x."""
    *kernel, width, depth = filter.shape
    dilations, groups = dilations or [1] * len(kernel), x.shape[-1] // width
    x = F.pad(x, [0, 0, *(cells for pair in reversed(pairs) for cells in pair)])
    axes = list(zip(x.shape[-1 - len(kernel) : -1], kernel, strides, dilations, strict=True))
    total = 0
    for tap in itertools.product(*map(range, kernel)):
        window = [slice(t * d, n - (k - 1 - t) * d, s) for t, (n, k, s, d) in zip(tap, axes, strict=True)]
        cells = x[(..., *window, slice(None))].unflatten(-1, (groups, width))
        taps = filter[tap].view(width, groups, depth // groups)
        total = total + torch.einsum("...gi,igo->...go", cells, taps).flatten(-2)
    return total


def defined_transpose(y, filter, x_shape, *geometry):
    x = y.new_zeros(x_shape, requires_grad=True)
    return torch.autograd.grad(defined_conv(x, filter, *geometry), x, y, create_graph=True)[0]


def assert_same(got, expected, leaves):
    """The values, the gradient of each leaf, and that the result is dense."""
    assert got.is_contiguous()
    torch.testing.assert_close(got, expected)
    gradient = torch.randn_like(got)
    found = torch.autograd.grad(got, leaves, gradient, retain_graph=True)
    torch.testing.assert_close(found, torch.autograd.grad(expected, leaves, gradient))


# x, filter, strides, padding, dilations, and the padding as pairs.
LAYERS = {
    "1d": ((2, 9, 4), (3, 2, 6), [2], "Same", [1], [(1, 1)]),
    "1d_causal": ((2, 7, 4), (3, 1, 4), [1], "CAUSAL", [2], [(4, 0)]),
    "1d_one_channel": ((2, 8, 1), (3, 1, 4), [2], [(2, 1)], [1], [(2, 1)]),
    "1d_one_filter": ((2, 8, 3), (3, 3, 1), [1], "causal", [1], [(2, 0)]),
    "1d_one_cell_out": ((2, 4, 3), (4, 3, 2), [1], "valid", [1], [(0, 0)]),
    "1d_one_cell_in": ((2, 1, 3), (2, 3, 2), [1], 2, [1], [(2, 2)]),
    "2d_groups": ((2, 6, 5, 4), (3, 2, 2, 6), [2, 1], "SAME", [1, 2], [(0, 1), (1, 1)]),
    "2d_one_channel": ((2, 4, 5, 1), (2, 2, 1, 3), [1, 1], "VALID", [1, 1], [(0, 0), (0, 0)]),
    "2d_one_filter": ((2, 4, 5, 3), (2, 2, 3, 1), [1, 2], [1, 0], [1, 1], [(1, 1), (0, 0)]),
    "2d_no_batch": ((5, 4, 2), (2, 3, 2, 3), [1, 1], [[1, 0], [0, 2]], [2, 1], [(1, 0), (0, 2)]),
    "2d_two_batch_axes": ((2, 3, 4, 4, 2), (3, 3, 2, 2), [2, 2], "same", [1, 1], [(0, 1), (0, 1)]),
    "3d": ((1, 3, 4, 3, 4), (2, 2, 1, 2, 2), [1, 2, 1], "same", [1, 1, 1], [(0, 1), (0, 0), (0, 0)]),
}


@both_formats
@pytest.mark.parametrize("name", LAYERS)
def test_each_function_and_its_gradients_follow_the_definition(name, last):
    x_shape, filter_shape, strides, padding, dilations, pairs = LAYERS[name]
    rank, x, filter = len(strides), randn(*x_shape), randn(*filter_shape)
    defined, given, format = (strides, pairs, dilations), (strides, padding, dilations), named(rank, last)

    def ours(tensor):
        return in_format(tensor, rank, last)

    y = defined_conv(x, filter, *defined)
    dy, y_bias, x_bias = randn(*y.shape), randn(y.shape[-1]), randn(x_shape[-1])
    dx = defined_transpose(dy, filter, x_shape, *defined)
    (dfilter,) = torch.autograd.grad(y, filter, dy, create_graph=True)

    got = compat.conv_backprop_filter(ours(x), filter_shape, ours(dy), *given, data_format=format)
    torch.testing.assert_close(got, dfilter)
    found, expected = (torch.autograd.grad(t.sin().sum(), (x, dy), retain_graph=True) for t in (got, dfilter))
    torch.testing.assert_close(found, expected)
    got = compat.conv(ours(x), filter, *given, data_format=format, bias=y_bias, activation="elu")
    assert_same(got, ours(F.elu(y + y_bias)), (x, filter, y_bias))
    got = compat.conv_backprop_input(ours(x).shape, filter, ours(dy), *given, data_format=format)
    assert_same(got, ours(dx), (dy, filter))
    crop = pairs if str(padding).lower() == "causal" else padding
    epilogue = {"data_format": format, "bias": x_bias, "activation": "leaky_relu", "slope": 0.2}
    got = compat.conv_transpose(ours(dy), filter, ours(x).shape, strides, crop, dilations, **epilogue)
    expected = F.leaky_relu(defined_transpose(dy, filter, x_shape, *defined) + x_bias, 0.2)
    assert_same(got, ours(expected), (dy, filter, x_bias))


def test_a_transposed_output_is_cropped_on_four_sides_and_padded():
    y, filter, bias = randn(1, 3, 4, 2), randn(3, 2, 5, 2), randn(5)
    got = compat.conv_transpose(
        y, filter, None, (2, 3), (0, 1, 2, 1), (1, 2), bias=bias, output_padding=(1, 2)
    )
    expected = defined_transpose(y, filter, (1, 7, 11, 5), [2, 3], [(0, 1), (2, 1)], [1, 2]) + bias
    assert_same(got, expected, (y, filter, bias))


@pytest.mark.parametrize(
    ("last", "strides", "padding"),
    [
        (True, [1, 2, 1, 1], [[0, 0], [1, 2], [3, 0], [0, 0]]),
        (False, [1, 1, 2, 1], [[0, 0], [0, 0], [1, 2], [3, 0]]),
        (True, (2, 1), (1, 2, 3, 0)),
        (False, (2, 1), (1, 2, 3, 0)),
        (True, (2, 1), [0, 0, 1, 2, 3, 0, 0, 0]),
        (False, (2, 1), [0, 0, 0, 0, 1, 2, 3, 0]),
    ],
)
def test_strides_and_padding_may_list_every_axis(last, strides, padding):
    x, filter = randn(2, 5, 4, 3), randn(2, 2, 3, 2)
    got = compat.conv(in_format(x, 2, last), filter, strides, padding, None, data_format=named(2, last))
    assert_same(got, in_format(defined_conv(x, filter, [2, 1], [(1, 2), (3, 0)]), 2, last), (x, filter))


@pytest.mark.parametrize("shape", [[2, 7, 5, 3], (7, 5), torch.tensor([2, 7, 5, 3]), np.array([2, 7, 5, 3])])
def test_a_shape_may_be_spatial_or_an_array(shape):
    y, filter = randn(2, 4, 3, 2), randn(3, 3, 3, 2)
    expected = defined_transpose(y, filter, (2, 7, 5, 3), [2, 2], [(1, 1), (1, 1)])
    torch.testing.assert_close(compat.conv_transpose(y, filter, shape, 2, "SAME"), expected)
    torch.testing.assert_close(compat.conv_backprop_input(shape, filter, y, 2, "SAME"), expected)


@pytest.mark.parametrize(("rounding", "after"), [("floor", (0, 0)), ("round", (0, 1)), ("ceil", (2, 1))])
def test_rounding_pads_after(rounding, after):
    x, filter = randn(1, 6, 7, 1), randn(2, 2, 1, 2)
    expected = defined_conv(x, filter, [3, 3], [(0, cells) for cells in after])
    torch.testing.assert_close(compat.conv(x, filter, 3, rounding=rounding), expected)
    torch.testing.assert_close(compat.depthwise_conv2d(x, filter, 3, rounding=rounding), expected)


@both_formats
@pytest.mark.parametrize("shape", [(), (1,), (3,), (1, 1, 3), (3, 3, 3), (3, 1), (2, 1, 1, 1, 3)], ids=str)
def test_a_slope_broadcasts_in_the_data_format(shape, last):
    """Every size of a sample is 3, so that a slope along the wrong axis would fit too."""
    x, filter, slope = randn(2, 2, 3, 3, 2), randn(1, 1, 2, 3), randn(*shape)
    y = in_format(defined_conv(x, filter, [1, 1], [(0, 0)] * 2), 2, last)
    slopes = slope.view(3, 1, 1) if shape == (3,) and not last else slope
    got = compat.conv(
        in_format(x, 2, last), filter, data_format=named(2, last), activation="prelu", slope=slope
    )
    assert_same(got, torch.where(y > 0, y, slopes * y), (x, filter, slope))


def test_an_empty_batch_gives_an_empty_output():
    x, filter = randn(2, 0, 4, 4, 3), randn(2, 2, 3, 5)
    y = compat.conv(x, filter)
    assert y.shape == (2, 0, 3, 3, 5)
    assert compat.conv_backprop_input(x.shape, filter, y).shape == x.shape
    assert torch.equal(compat.conv_backprop_filter(x, filter.shape, y), torch.zeros_like(filter))


@pytest.mark.parametrize("sequence", [list, torch.tensor])
def test_a_shape_that_changes_in_place_is_read_again(sequence):
    y, filter, size = randn(1, 3, 2), randn(3, 1, 2), sequence([5])
    assert compat.conv_transpose(y, filter, size, 2, "same").shape == (1, 5, 1)
    size[0] = 6
    assert compat.conv_transpose(y, filter, size, 2, "same").shape == (1, 6, 1)


def test_all_follow_autocast():
    x, filter = torch.randn(1, 4, 4, 2), torch.randn(2, 2, 2, 2)
    with torch.autocast("cpu", torch.bfloat16):
        y = compat.conv(x.bfloat16(), filter, bias=torch.ones(2))
        dx, dfilter = (
            compat.conv_backprop_input(x.shape, filter, y),
            compat.conv_backprop_filter(x, [2] * 4, y),
        )
    assert y.dtype == dx.dtype == dfilter.dtype == torch.bfloat16


def test_a_model_compiles_as_one_graph():
    def model(x, filter):
        y = compat.conv(x, filter, [1, 2, 2, 1], "SAME", activation="relu").relu_()
        y = compat.conv_transpose(y, filter, x.shape, 2, "SAME")
        return compat.matmul(y, y, transpose_a=True, bias=y[0, 0, 0], activation="gelu")

    x, filter = torch.randn(2, 5, 4, 2), torch.randn(3, 3, 2, 4)
    torch.testing.assert_close(
        torch.compile(model, backend="eager", fullgraph=True)(x, filter), model(x, filter)
    )
