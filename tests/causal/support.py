"""The causal functions' rules, token by token in float64, and operands to try them on."""

import itertools
import re

import torch
import torch.nn.functional as F

from tconv.tuning import check


def draw(shape, dtype, device, layout="contiguous"):
    """A leaf of [batch, channels, tokens], or a view of one."""
    batch, channels, length = shape
    if layout == "contiguous":
        return torch.randn(shape).to(device, dtype)
    if layout == "stepped":
        return torch.randn(batch, 2 * channels, 3 * length).to(device, dtype)[:, ::2, 1::3]
    start = {"token_major": 0, "slice": 8, "odd_slice": 3}[layout]
    wide = torch.randn(batch, length, channels + 2 * start).to(device, dtype)
    return wide[..., start : start + channels].mT


def exact(x, weight, bias=None, seq_idx=None, cu_seqlens=None, initial=None, activation=None):
    """The output and the final states, for operands in float64."""
    (batch, channels, length), memory = x.shape, weight.shape[1] - 1
    pieces = [(sample, 0, length) for sample in range(batch)]
    if cu_seqlens is not None:
        rising = itertools.accumulate((min(max(own, 0), length) for own in cu_seqlens.tolist()), max)
        pieces = [(0, *bounds) for bounds in itertools.pairwise(rising)]
    y, finals = [[x.new_zeros(channels)] * length for _ in range(batch)], []
    for number, (sample, start, end) in enumerate(pieces):
        before = x.new_zeros(channels, memory) if initial is None else initial[number]
        cells = torch.cat([before, x[sample, :, start:end]], 1)
        finals.append(cells[:, cells.shape[1] - memory :])
        ids = [0] * length if seq_idx is None else seq_idx[sample].tolist()
        ids = ids[:1] * memory + ids
        for at in range(end - start):
            if ids[at + memory] >= 0:
                taps = [k for k in range(memory + 1) if ids[at + k] == ids[at + memory]]
                total = sum(cells[:, at + k] * weight[:, k] for k in taps) + (0 if bias is None else bias)
                y[sample][start + at] = F.silu(total) if activation else total
    return torch.stack([torch.stack(own, 1) for own in y]), torch.stack(finals)


def doubled(tensor):
    if tensor is None:
        return None
    return tensor.detach().cpu().double().requires_grad_() if tensor.is_floating_point() else tensor.cpu()


def assert_right(got, expected):
    assert got.shape == expected.shape
    if got.numel():
        assert not check._count_wrong(got.detach().cpu(), expected.detach(), check.TOLERANCES[got.dtype])


def assert_onnx_has_all_of(graph):
    """PyTorch's ONNX exporters stop at these operators."""
    assert not re.findall(
        r"(?:aten(?:::|\.)(?:searchsorted|cummax|bucketize)|aten::(?:mT|empty_like)\b|tconv::|ops\.tconv|PythonOp)",
        str(graph),
    )
