"""Subclasses that compute a convolution themselves, and tensors that arrive after a call's checks."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad

import tconv
from tests.oracle import Case

FUNCTIONS = [getattr(F, f"{op}{rank}d") for op in ("conv", "conv_transpose") for rank in (1, 2, 3)]


class Packed(torch.Tensor):
    """Holds four times its values, and unpacks itself in torch.nn.functional, as quantized tensors do."""

    calls = []  # noqa: RUF012

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), named=None):
        if function in FUNCTIONS:
            cls.calls.append((function, [getattr(value, "shape", value) for value in arguments]))
            arguments = [
                value.as_subclass(torch.Tensor) / 4 if isinstance(value, cls) else value
                for value in arguments
            ]
        with torch._C.DisableTorchFunctionSubclass():
            return function(*arguments, **(named or {}))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def machine(request, launched):
    """The type of the test's device, where no kernel may run."""
    yield request.param
    assert not launched


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
@pytest.mark.parametrize("operand", ["input", "weight", "bias"])
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv1d(4, 4, 4, padding="same", groups=4), (2, 4, 7)),
        (nn.Conv2d(4, 4, 3, 2, 1, groups=2, padding_mode="reflect"), (4, 5, 5)),
        (nn.Conv3d(2, 2, 2, groups=2), (1, 2, 3, 3, 3)),
        (nn.ConvTranspose1d(4, 2, 3, 2, 1, 1), (4, 5)),
        (nn.ConvTranspose2d(4, 2, 2, 2), (1, 4, 3, 3)),
    ],
)
def test_a_subclass_gets_the_call_of_torchs_own_layer(layer, shape, operand, dtype, machine):
    layer, x = copy.deepcopy(layer).to(machine), torch.randn(shape, device=machine)
    if operand == "input" and layer.padding_mode != "zeros":
        layer.padding_mode = "zeros"  # Padding would unwrap it.
    packed = (
        (40 * (x if operand == "input" else getattr(layer, operand)).detach()).to(dtype).as_subclass(Packed)
    )
    if operand == "input":
        x = packed
    else:
        delattr(layer, operand)
        setattr(layer, operand, packed)
    Packed.calls.clear()
    expected = layer(x)
    tconv.convert(layer)
    for _ in range(2):
        torch.testing.assert_close(layer(x), expected)
    assert [
        [tuple(value) if isinstance(value, list) else value for value in call[1]] for call in Packed.calls[1:]
    ] == [[tuple(value) if isinstance(value, list) else value for value in Packed.calls[0][1]]] * 2


@pytest.mark.parametrize("position", range(3))
@pytest.mark.parametrize(
    "case",
    [
        Case((2, 4, 7), (4, 1, 3), stride=2, padding="causal", groups=4, activation="silu"),
        Case((2, 4, 7), (4, 1, 3), stride=2, padding="same", groups=4),
        Case((2, 4, 5, 5), (4, 1, 3, 3), padding=1, groups=4, activation="prelu"),
        Case((2, 4, 5), (4, 2, 3), "conv_transpose", stride=2, padding=1, activation="relu"),
    ],
)
def test_a_subclass_is_unpacked_under_tconvs_own_arguments_too(case, position, machine):
    tensors = [tensor.detach() for tensor in case.tensors(machine)]
    expected = case.reference(*tensors)
    tensors[position] = (4 * tensors[position]).as_subclass(Packed)
    torch.testing.assert_close(case.run(*tensors), expected)


@pytest.mark.parametrize("position", range(3))
def test_a_subclass_is_unpacked_where_a_transposed_output_is_cropped_unevenly(position, machine):
    case = Case((2, 4, 5), (4, 2, 3), "conv_transpose", stride=2, padding="same")
    tensors = [tensor.detach() for tensor in case.tensors(machine)]
    expected = case.reference(*tensors)
    tensors[position] = (4 * tensors[position]).as_subclass(Packed)
    torch.testing.assert_close(case.run(*tensors), expected)


def test_explain_lists_a_layer_whose_input_is_a_subclass():
    layer = tconv.nn.Conv1d(4, 4, 3, groups=4)
    report = tconv.explain(layer, torch.ones(1, 4, 5).as_subclass(Packed))
    assert {row.kernel for row in report.rows} == {"torch"}
    assert "no kernel takes the tensor subclass Packed" in str(report)


CASE = Case((2, 4, 11), (4, 1, 3), groups=4, layout="contiguous")
SPOILS = {
    "wider": lambda tensor: tensor.double(),
    "narrower": lambda tensor: tensor.half(),
    "shorter": lambda tensor: tensor[..., :-1],
    "fewer": lambda tensor: tensor[:1],
    "elsewhere": lambda tensor: tensor.to("meta"),
}


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("is_warm", [False, True])
@pytest.mark.parametrize("position", [0, 1])
@pytest.mark.parametrize("spoil", SPOILS)
def test_an_operand_that_comes_back_changed_is_refused_and_spoils_no_later_call(
    spoil, position, is_warm, create_graph, launched, triton_backend
):
    tensors = CASE.tensors("cpu")

    def gradients(convolve=CASE.run):
        return torch.autograd.grad(convolve(*tensors).sin().sum(), tensors, create_graph=create_graph)

    def spoilt(*tensors):
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: SPOILS[spoil](tensor.detach()) if tensor is tensors[position] else tensor.detach(),
            lambda tensor: tensor,
        ):
            return CASE.run(*tensors)

    if is_warm:
        gradients()
    with pytest.raises(RuntimeError, match=r"needs a torch.float32 tensor \[\d, \d, \d+\] on cpu, not a"):
        gradients(spoilt)
    launched.clear()
    torch.testing.assert_close(gradients(), gradients(CASE.reference))
    assert launched.kinds == ["fprop", *(["dgrad", "wgrad"] if create_graph else ["backward"])]


@pytest.mark.parametrize("spoil", ["wider", "shorter"])
def test_data_that_is_replaced_before_backward_is_refused(spoil, triton_backend):
    x, w, bias = CASE.tensors("cpu")
    y = CASE.run(x, w, bias)
    w.data = SPOILS[spoil](w.data)
    with pytest.raises(RuntimeError, match=r"an assignment to \.data"):
        torch.autograd.grad(y.sum(), x)


@pytest.mark.parametrize("activation", ["relu", "silu", "elu"])
def test_sums_that_come_back_wider_are_cast_as_torch_casts_them(activation, differentiated, triton_backend):
    case = Case((2, 4, 11), (4, 1, 3), "conv_transpose", groups=4, activation=activation)
    tensors = case.tensors("cpu")
    expected = torch.autograd.grad(case.reference(*tensors).sum(), tensors)
    for is_wider in (False, True, False):
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor, is_wider=is_wider: (
                tensor.detach().double() if is_wider and tensor.shape[-1] == 13 else tensor.detach()
            ),
            lambda tensor: tensor,
        ):
            y = case.run(*tensors)
        torch.testing.assert_close(torch.autograd.grad(y.sum(), tensors), expected)
    assert len(differentiated) == 2


@pytest.mark.parametrize("spoil", ["wider", "shorter"])
def test_a_slope_that_comes_back_changed_reaches_no_kernel(spoil, differentiated, triton_backend):
    case = Case((2, 4, 11), (4, 1, 3), groups=4, activation="prelu")
    tensors = case.tensors("cpu")
    change = {"wider": torch.Tensor.double, "shorter": lambda tensor: tensor[:, :3]}[spoil]
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: change(tensor.detach()) if tensor.numel() == 4 else tensor.detach(),
        lambda tensor: tensor,
    ):
        y = case.run(*tensors)
    with pytest.raises(RuntimeError):
        y.sum().backward()
    assert not differentiated


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("position", range(3))
def test_a_tangent_of_another_dtype_is_refused_as_in_torch(position, triton_backend):
    tensors = [tensor.detach() for tensor in CASE.tensors("cpu")]
    tangent = torch.randn_like(tensors[position], dtype=torch.float16)

    def derivative(convolve):
        with forward_ad.dual_level():
            duals = [
                forward_ad.make_dual(tensor, tangent) if at == position else tensor
                for at, tensor in enumerate(tensors)
            ]
            try:
                return forward_ad.unpack_dual(convolve(*duals)).tangent.float()
            except RuntimeError:
                return None

    assert derivative(CASE.run) is derivative(CASE.reference) is None


def test_a_compiled_backward_pass_refuses_such_an_operand_too(triton_backend):
    x, w, bias = CASE.tensors("cpu")
    y = torch.compile(CASE.run, backend="eager", fullgraph=True)(x, w, bias)
    w.data = w.data.double()
    with pytest.raises(RuntimeError, match=r"needs a torch\.float32 tensor"):
        torch.autograd.grad(y.sum(), x)


@pytest.mark.parametrize("casts", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (
            lambda x, w: tconv.conv1d(x, w, padding="causal", groups=4),
            lambda x, w: F.conv1d(F.pad(x, (2, 0)), w, groups=4),
        ),
        (lambda x, w: tconv.conv1d(x, w, groups=4, keep_layout=True), lambda x, w: F.conv1d(x, w, groups=4)),
        (
            lambda x, w: tconv.conv_transpose1d(x, w, stride=2, output_size=[14]),
            lambda x, w: F.conv_transpose1d(x, w, stride=2, output_padding=1),
        ),
    ],
)
def test_a_subclass_is_neither_cast_nor_refused_for_tconvs_own_arguments(ours, theirs, dtype, casts, machine):
    x, w = (
        torch.randn(1, 4, 6, device=machine),
        (40 * torch.randn(4, 1, 3)).to(machine, dtype).as_subclass(Packed),
    )
    with torch.autocast(machine, enabled=casts):
        torch.testing.assert_close(ours(x, w), theirs(x, w))
