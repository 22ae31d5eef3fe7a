"""The ways of running a causal call in the benchmark: tconv's, PyTorch's, and other packages'."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tconv.launch.layout import Layout
from tconv.launch.tensors import TensorSpec
from tconv.ops.causal import reference
from tconv.ops.causal.problem import BACKWARD, CAUSAL, OPERANDS, STATES, TENSORS, CausalProblem
from tconv.ops.causal.reference import Sequences
from tconv.runtime.contenders import Call, Contenders, Differentiated, compiled
from tconv.tuning.check import random_tensor

PEERS = {"causal": "tconv.causal", "causal_conv1d": "causal-conv1d", "fla": "fla"}

Filtering = Callable[..., Any]
"""Takes x, the weight of [channels, width] and the bias, and `activation` by name."""

_SEQUENCES_OF_A_ROW = 4


def contenders(
    forward: CausalProblem,
    given: Sequence[TensorSpec],
    passes: Sequence[str],
    device: torch.device,
    causal: ModuleType,
) -> Contenders:
    """`causal` is `tconv.causal`."""
    generator, kind, activation = torch.Generator(device).manual_seed(0), forward.kind, forward.activation
    tensors = {spec.name: _draw(spec, forward, generator) for spec in given}
    names = OPERANDS if kind == CAUSAL else TENSORS[kind][:-1]
    has_final, is_plain = bool(forward.get("final")), not any(map(forward.get, TENSORS[kind][3:-2]))

    def call_of(function: Callable[..., Tensor]) -> Call:
        operands = [tensors.get(name) for name in names]
        if "state" in tensors:  # A step changes it.
            operands[1] = torch.empty_like(tensors["state"]).copy_(tensors["state"])
        needs_grad = [BACKWARD in passes and name not in ("seq_idx", "cu_seqlens") for name in names]
        return Differentiated(function, operands, needs_grad, tensors.get("dy"), "forward" in passes)

    def by_tconv(*operands: Any) -> Tensor:
        if kind == STATES:
            return causal.causal_conv1d_varlen_states(
                operands[0][0].t(), operands[1], forward.tensor("final").shape[2]
            )
        if kind != CAUSAL:
            return causal.causal_conv1d_update(*operands[:4], activation, *operands[4:])
        *first, bounds, initial = operands
        result = causal.causal_conv1d_fn(*first, initial, has_final, activation=activation, cu_seqlens=bounds)
        return result[0] if has_final else result

    def by_torch(*operands: Any) -> Tensor:
        if kind == STATES:
            return reference.last_tokens(operands[0], operands[1], forward.tensor("final").shape[2])
        if kind == CAUSAL and is_plain and not has_final:
            return _convolved(operands[0], operands[1], operands[2], activation, forward.taps - 1)
        if kind == CAUSAL:
            return reference.forward(Sequences(*operands), activation, has_final)[0]
        x, state, weight, bias, lengths, rows = operands
        if lengths is not None or rows is not None:
            return reference.update(x, state, weight, bias, lengths, rows, activation)
        tokens = torch.cat([state, x.to(state.dtype)], 2)
        state.copy_(tokens[..., x.shape[2] :])
        return _convolved(
            tokens[..., state.shape[2] - forward.taps + 1 :].to(x.dtype), weight, bias, activation, 0
        )

    def by_package(function: Filtering) -> Call:
        return call_of(lambda x, weight, bias, *_: function(x, weight, bias, activation=activation))

    packages = packages_at(device) if kind == CAUSAL and is_plain and not has_final else {}
    return Contenders(
        tconv=lambda: call_of(by_tconv),
        torch=lambda: call_of(by_torch),
        others={name: functools.partial(by_package, function) for name, function in packages.items()},
        compiled=lambda: call_of(compiled(by_torch, device)),
    )


def _convolved(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, padding: int
) -> Tensor:
    """As a model without the package computes it."""
    bias = None if bias is None else bias.to(x.dtype)
    y = F.conv1d(x, weight.to(x.dtype).unsqueeze(1), bias, padding=padding, groups=len(weight))
    y = y[..., : y.shape[2] - padding]
    return F.silu(y) if activation else y


def _draw(spec: TensorSpec, forward: CausalProblem, generator: torch.Generator) -> Tensor:
    """Sequences are of one length, and each sample has a row of the state to itself if there are enough."""
    if spec.dtype.is_floating_point:
        scale = forward.taps**-0.5 if spec.name == "weight" else 1.0
        return random_tensor(spec.shape, spec.layout or Layout(spec.strides), spec.dtype, generator, scale)
    at, length = torch.arange(spec.shape[-1], device=generator.device), forward.tensors[0].shape[2]
    if spec.name == "seq_idx":
        at = (at * _SEQUENCES_OF_A_ROW // length).repeat(spec.shape[0], 1)
    elif spec.name == "cu_seqlens":
        at = at * length // (len(at) - 1)
    return at.to(spec.dtype)


def packages_at(device: torch.device) -> dict[str, Filtering]:
    return {name: run for name, run in _PACKAGES.items() if device.type == "cuda" and _is_installed(name)}


def _is_installed(package: str) -> bool:
    """The module that `tconv.causal.install` offers has no origin."""
    spec = importlib.util.find_spec(package)
    return spec is not None and spec.origin is not None


@functools.cache
def _function(module: str, name: str) -> Filtering:
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:  # As when it was built for another torch.
        raise RuntimeError(f"{module} does not give {name}: {error}") from error


def _by_causal_conv1d(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> object:
    return _function("causal_conv1d", "causal_conv1d_fn")(x, weight, bias, activation=activation)


def _by_fla(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> object:
    run = _function("fla.modules.convolution", "causal_conv1d")
    return run(x.mT, weight, bias, activation=activation)[0].mT  # type: ignore[index]


_PACKAGES = {"causal_conv1d": _by_causal_conv1d, "fla": _by_fla}
