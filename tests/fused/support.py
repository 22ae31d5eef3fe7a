"""Blocks with norms round a depthwise layer, and their comparison with eager torch in float64."""

import copy
import random
from unittest import mock

import torch
from torch import nn

from tconv import dynamo_api
from tconv.hardware import gpu
from tconv.ops import task_of
from tconv.ops.conv_norm.problem import FORWARD_PASSES
from tconv.ops.pointwise.layer import PointwiseLayer
from tconv.tuning import check
from tconv.workloads.workload import parse_layer

NORMS = (nn.BatchNorm2d, nn.SyncBatchNorm)


def fused_layer(input=(2, 8, 9, 10), taps=3, stride=1, **fields):
    channels = input[1]
    record = {"input": input, "weight": [channels, 1, taps, taps], "groups": channels, "stride": stride}
    usual = {"padding": taps // 2, "layout": "channels_last", "norm_before": "relu6", "norm_after": "batch"}
    return parse_layer(record | usual | fields)


def pointwise_layer(input=(3, 24, 9, 10), outputs=40, **fields):
    return parse_layer(
        {"input": input, "weight": [outputs, input[1], 1, 1], "layout": "channels_last"} | fields
    )


def block(channels=4, activation=nn.ReLU6, taps=3, stride=1, bias=False, **norm):
    layer = nn.Conv2d(channels, channels, taps, stride, taps // 2, groups=channels, bias=bias)
    first, second = (nn.BatchNorm2d(channels, **norm) for _ in range(2))
    return nn.Sequential(first, activation(), layer, second, activation())


class Excite(nn.Module):
    """Squeeze-excite."""

    def __init__(self, channels, squeeze=lambda x: x.mean((2, 3), keepdim=True)):
        super().__init__()
        self.layer, self.squeeze = nn.Conv2d(channels, channels, 1), squeeze

    def forward(self, x):
        return x * self.layer(self.squeeze(x)).sigmoid()


def inverted_residual(outer=3, inner=6, excite=False, bias=False, **layer):
    expanding, projecting = (nn.Conv2d(*pair, 1, bias=bias) for pair in ((outer, inner), (inner, outer)))
    between = Excite(inner) if excite else nn.Identity()
    return nn.Sequential(
        expanding, *block(inner, bias=bias, **layer), between, projecting, nn.BatchNorm2d(outer)
    )


def run_task(task, device, seed=None, change=lambda given: None):
    """The task's inputs, its plan, and the results by name."""
    card, inputs = gpu.info_of(device), task.make_inputs(device)
    change(task.by_name(inputs))
    candidate = task.default(card) if seed is None else random.Random(seed).choice(task.candidates(card))
    assert candidate in task.candidates(card)
    plan = task.bind(candidate, card, device)
    return inputs, plan, plan.trial(inputs)


def kernel_of(layer, name):
    if isinstance(layer, PointwiseLayer):
        return "pointwise_product" if name in FORWARD_PASSES else "pointwise_backward"
    return "depthwise_slide" if name in FORWARD_PASSES else "fused_backward"


def assert_right(layer, device, launched, seed=None):
    """Each pass that it can have."""
    for name in layer.possible_passes:
        inputs, plan, results = run_task(task := task_of(layer.problem(name)), device, seed)
        check.require_right(task, plan, inputs, results)
    assert launched.kernels == [kernel_of(layer, name) for name in layer.possible_passes]


def scrambled(model):
    """With norms that are far from the identity, and a gamma of 0 in each."""
    for norm in model.modules():
        if isinstance(norm, NORMS) and norm.affine:
            nn.init.uniform_(norm.weight, -2.5, 2.5).data[0] = 0
            nn.init.uniform_(norm.bias, -1, 2)
    return model


def images(*shape, last=True, device="cpu", dtype=torch.float64):
    layout = torch.channels_last if last else torch.contiguous_format
    return torch.randn(shape, dtype=dtype, device=device).contiguous(memory_format=layout)


def without_inductor():
    """Runs the rewritten graphs through autograd's tracer alone, which needs no C++ compiler."""
    return mock.patch.object(
        dynamo_api, "inductor_backend", lambda *_: torch._dynamo.lookup_backend("aot_eager")
    )


def assert_as_float64(model, batches, modes=("train", "train", "infer"), tolerance=1e-9, **arguments):
    """Steps of the compiled model give an eager copy's outputs, gradients and buffers."""
    exact = copy.deepcopy(model).double()
    compiled = torch.compile(model, backend="tconv", **{"fullgraph": True} | arguments)
    for step, mode in enumerate(modes):
        x, found = batches[step % len(batches)], []
        for own, given in ((compiled, x.clone()), (exact, x.to(torch.float64, copy=True))):
            own.train(mode == "train").zero_grad()
            with torch.set_grad_enabled(mode != "infer"):
                y = own(given.requires_grad_(mode != "infer"))
            if y.requires_grad:
                y.backward(torch.arange(y.numel(), device=y.device).sin().half().view(y.shape).to(y.dtype))
            found.append([y, given.grad, *(parameter.grad for parameter in own.parameters()), *own.buffers()])
        if not x.is_cuda or x.dtype is torch.float64:  # On a GPU, float64 has layouts of its own.
            assert found[0][0].is_contiguous() == found[1][0].is_contiguous()
        for at, (ours, theirs) in enumerate(zip(*found, strict=True)):
            assert (ours is None) == (theirs is None)
            if ours is not None:
                error = (ours - theirs).abs().max() / theirs.abs().max().clamp_min(1)
                assert error <= tolerance, f"step {step}, tensor {at}"
