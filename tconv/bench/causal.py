"""The contenders for causal layers alone: `tconv.causal`, and the packages that it stands in for."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from tconv import settings
from tconv.bench.cases import Case
from tconv.bench.contenders import Contender, Operands
from tconv.causal import causal_conv1d_fn
from tconv.ops.causal.problem import has_one_pass_backward
from tconv.workloads.workload import PAIR

LAYERS = Path(__file__).with_name("causal_layers.json")
"""A run without a workload has these too."""

Filtering = Callable[..., object]
"""Takes x, the weight of [channels, width] and the bias, and `activation` by name."""

Maker = Callable[[str, Case, Operands], Contender]


def makers_for(case: Case, device: torch.device, cache: str) -> dict[str, Maker]:
    """Empty unless the layer is causal. Their backward passes give every gradient, so never for just one."""
    spec, geometry = case.layer.spec, case.layer.spec.geometry
    if not (
        has_one_pass_backward(spec)
        and (geometry.padding, geometry.y_size) == ((geometry.taps - 1,), geometry.x_size)
        and (spec.activation is None or spec.activation.name == "silu")
        and case.wants(PAIR[0]) == case.wants(PAIR[1])
    ):
        return {}
    functions: dict[str, Filtering] = {"causal": causal_conv1d_fn, **_packages_at(device)}
    backend = "triton" if case.kernels else "auto"
    setting = functools.partial(settings.options, backend=backend, on_miss="torch", cache=cache)

    def make(name: str, case: Case, tensors: Operands) -> Contender:
        run = functools.partial(functions[name], activation=spec.activation and spec.activation.name)
        return Contender(name, lambda x, w, bias, _: run(x, w.squeeze(1), bias), case, tensors, setting)  # type: ignore[arg-type,return-value]

    return dict.fromkeys(functions, make)


def _packages_at(device: torch.device) -> dict[str, Filtering]:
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
