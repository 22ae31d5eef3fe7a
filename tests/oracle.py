"""Test cases, and their right answers in float64. Shares no arithmetic with tconv."""

import dataclasses
import math

import torch
import torch.nn.functional as F

import tconv

ACTIVATIONS = {
    "relu": F.relu,
    "relu6": F.relu6,
    "elu": F.elu,
    "leaky_relu": F.leaky_relu,
    "prelu": F.prelu,
    "silu": F.silu,
    "gelu": F.gelu,
    "hardswish": F.hardswish,
    "gelu_tanh": lambda sums: F.gelu(sums, approximate="tanh"),
}


@dataclasses.dataclass(frozen=True)
class Case:
    """One call. A padding is a name, a number, or for each axis a number or a pair."""

    input: tuple
    weight: tuple
    op: str = "conv"
    bias: bool = True
    stride: object = 1
    padding: object = 0
    dilation: object = 1
    groups: int = 1
    output_padding: object = 0
    dtype: str = "float32"
    layout: str = "channels_last"
    twist: str | None = None
    activation: str | None = None
    """PReLU's slope is the last of the tensors, and needs a bias before it."""

    @property
    def rank(self):
        return len(self.weight) - 2

    @property
    def transposed(self):
        return self.op == "conv_transpose"

    def each(self, name):
        value = getattr(self, name)
        return list(value) if isinstance(value, (list, tuple)) else [value] * self.rank

    def run(self, input, weight, bias=None, slope=None):
        names = ("stride", "padding", "dilation", "groups", "activation")
        arguments = {name: getattr(self, name) for name in names} | {"slope": slope}
        if self.transposed:
            arguments["output_padding"] = self.output_padding
        return getattr(tconv, f"{self.op}{self.rank}d")(input, weight, bias, **arguments)

    def pairs(self):
        pairs = []
        axes = (self.input[2:], self.weight[2:], *map(self.each, ("stride", "dilation", "padding")))
        for size, taps, stride, dilation, padding in zip(*axes, strict=True):
            reach = dilation * (taps - 1) + 1
            if padding == "same" and self.transposed:
                before = max(reach - stride, 0) // 2
                pairs.append((before, reach - stride - before))
            elif padding == "causal" and self.transposed:
                pairs.append((0, max(reach - stride, 0)))
            elif padding == "same":
                total = max((math.ceil(size / stride) - 1) * stride + reach - size, 0)
                pairs.append((total // 2, total - total // 2))
            elif isinstance(padding, str):
                pairs.append({"valid": (0, 0), "causal": (reach - 1, 0)}[padding])
            else:
                pairs.append(tuple(padding) if isinstance(padding, (list, tuple)) else (padding, padding))
        return pairs

    def reference(self, input, weight, bias=None, *slope):
        sums = self.sums(input, weight, bias)
        return ACTIVATIONS[self.activation](sums, *slope) if self.activation else sums

    def sums(self, input, weight, bias=None):
        """Torch's unpadded convolution, with the padding or cropping spelt out around it."""
        stride, dilation = self.each("stride"), self.each("dilation")
        convolve = getattr(F, f"{self.op}{self.rank}d")
        if not self.transposed:
            padded = F.pad(input, [cells for pair in reversed(self.pairs()) for cells in pair])
            return convolve(padded, weight, bias, stride, 0, dilation, self.groups)
        output = convolve(input, weight, None, stride, 0, 0, self.groups, dilation)
        for axis, ((before, after), extra) in enumerate(
            zip(self.pairs(), self.each("output_padding"), strict=True), 2
        ):
            size = output.shape[axis] - before - after + extra
            room = [0, 0] * (output.dim() - 1 - axis) + [0, abs(after) + extra]
            output = F.pad(output, room).narrow(axis, before, size)
        return output if bias is None else output + bias.view(-1, *[1] * self.rank)

    def tensors(self, device):
        """Input, weight and, if there is one, bias: leaves that want gradients."""
        dtype, last = getattr(torch, self.dtype), self.layout == "channels_last"
        input, weight = torch.randn(self.input), torch.randn(self.weight)
        if self.twist == "large_values":
            # Products pass 65504, and neighbouring taps cancel.
            input = 300 + input
            weight = (300 + weight) * (1 - 2 * (torch.arange(weight.shape[-1]) % 2))
        if self.twist == "nan_in_one_group":
            input[(0, self.input[1] // self.groups, *(size // 2 for size in self.input[2:]))] = math.nan
        input, weight = input.to(device, dtype), weight.to(device, dtype)
        input, weight = lay_out(input, last), lay_out(weight, last and self.rank > 1)
        if self.twist == "strided_input":
            shape = (self.input[0], self.input[1] + 3, *self.input[2:-1], 2 * self.input[-1])
            input = lay_out(input.new_full(shape, math.nan), last)[:, :-3, ..., ::2].copy_(input)
        if self.twist == "offset_input":
            storage = input.new_full((input.numel() + 2,), math.nan)
            input = storage.as_strided(input.shape, input.stride(), 1).copy_(input)
        if self.twist == "permuted_weight":
            backwards = list(reversed(range(weight.dim())))
            weight = weight.permute(backwards).contiguous().permute(backwards)
        channels = self.weight[1] * self.groups if self.transposed else self.weight[0]
        bias = [torch.randn(channels).to(device, dtype)] if self.bias else []
        slope = [(torch.rand(channels) - 0.5).to(device, dtype)] if self.activation == "prelu" else []
        return [tensor.requires_grad_() for tensor in (input, weight, *bias, *slope)]

    def gradient_for(self, output):
        if self.twist == "expanded_grad":
            return output.new_ones(()).expand(output.shape)
        scale = 0.01 if self.twist == "large_values" else 1
        return torch.empty_like(output).copy_(torch.randn(output.shape) * scale)


def lay_out(tensor, channels_last):
    if not channels_last:
        return tensor.contiguous()
    return tensor.new_empty(tensor.movedim(1, -1).shape).movedim(-1, 1).copy_(tensor)


def answers(case, tensors, gradient):
    """The output and the gradients in float64, each with the sum of the sizes of its terms."""

    def activated(*leaves):
        sums, activate = case.sums(*leaves[:3]), ACTIVATIONS[case.activation]
        # The derivative is taken where unfused torch takes it: at the rounded sums.
        rounded = sums + (sums.to(gradient.dtype) - sums).detach().nan_to_num(0, 0, 0)
        return activate(sums, *leaves[3:]), activate(rounded, *leaves[3:])

    def steepest(*leaves):
        """No activation's derivative is larger than 1.5."""
        slope = leaves[3].view(-1, *[1] * case.rank) if leaves[3:] else 0
        return (case.sums(*leaves[:3]) * (1.5 + slope),) * 2

    def results(change, function):
        leaves = [change(tensor.detach().cpu().double()).contiguous().requires_grad_() for tensor in tensors]
        output, differentiated = function(*leaves) if case.activation else (case.sums(*leaves),) * 2
        return [
            output.detach(),
            *torch.autograd.grad(differentiated, leaves, change(gradient.cpu().double())),
        ]

    return list(zip(results(lambda tensor: tensor, activated), results(torch.abs, steepest), strict=True))


def assert_right(got, answer, what="", product_error=0.0):
    """Allows one rounding of the result, and the error of sums in float32 (float64 for float64)."""
    expected, magnitude = answer
    assert got.shape == expected.shape, what
    number = torch.finfo(got.dtype)
    sum_error = 16 * torch.finfo(torch.promote_types(got.dtype, torch.float32)).eps + product_error
    allowed = (expected.abs() + number.tiny) * number.eps / 2 + magnitude * sum_error
    got, finite = got.detach().cpu().double(), expected.isfinite()
    assert torch.equal(got.isfinite(), finite), f"{what}: the non-finite values are in the wrong places"
    excess = ((got - expected).abs() - allowed)[finite]
    assert (excess <= 0).all(), (
        f"{what}: {int((excess > 0).sum())} values are off, by up to {excess.max():.3g}"
    )


def check(case, device, tensors=None, product_error=0.0):
    """Runs a case through tconv's public function, forward and backward. Returns the output."""
    tensors = tensors or case.tensors(device)
    output = case.run(*tensors)
    gradient = case.gradient_for(output)
    results = [output, *torch.autograd.grad(output, tensors, gradient)]
    names = ("output", "input gradient", "weight gradient", "bias gradient", "slope gradient")
    for got, answer, name in zip(results, answers(case, tensors, gradient), names, strict=False):
        assert got.dtype == tensors[0].dtype
        # An activation's own gradient is rounded once more, as it is in torch.
        rounding = torch.finfo(got.dtype).eps / 2 if case.activation and name != "output" else 0
        assert_right(got, answer, f"{name} of {case}", product_error + rounding)
    return output
