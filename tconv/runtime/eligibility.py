"""What the kernels can take. The rest goes to torch, or under `backend="triton"` is an error."""

import functools
import importlib.util
import types
from collections.abc import Sequence

import torch

from tconv import torch_api
from tconv.errors import UnsupportedError
from tconv.hardware.device import DEFAULT_TARGET
from tconv.launch.tensors import DTYPES
from tconv.torch_api import runs_when_traced
from tconv.tracing import is_in_dual_level

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
KERNEL_DTYPES = frozenset(DTYPES.values())

TURNED_OFF = 'the option backend="torch" is set'
IN_A_MODE = (
    "a mode expects to see PyTorch's operators, as that of a selective checkpoint does; checkpoint it whole, "
    'or use torch.compile(backend="tconv")'
)


def serves_at(device: torch.device, backend: str) -> bool:
    if backend == "torch" or device.type == "meta":  # Meta tensors hold nothing to compute.
        return False
    return backend == "triton" or (device.type == "cuda" and has_triton())


def why_not_at(device: torch.device, backend: str) -> str | None:
    """`serves_at` in words."""
    if serves_at(device, backend):
        return None
    if backend == "torch":
        return TURNED_OFF
    if device.type == "cuda":
        return "Triton is not installed"
    return f'the tensors are on {device}, not a GPU; target="{DEFAULT_TARGET}" shows the plan for one'


def accepts(
    tensors: tuple[torch.Tensor | None, ...], device: torch.device, backend: str, traced: bool = False
) -> bool:
    """Whether the kernels can take these tensors now. Under `backend="triton"`, True or an error.

    A trace sees only the tensors' types. The dispatcher settles the rest before the operator runs.
    """
    obstacle = obstacle_in(tensors, traced)
    if backend != "triton":
        return obstacle is None and not (
            torch_api.is_in_function_mode() if traced else torch_api.is_in_mode()
        )
    if not has_triton():
        obstacle = "a machine without Triton"
    elif device.type != "cpu" and device.type != "cuda":
        obstacle = f"tensors on {device}"
    elif not traced and torch_api.is_in_dispatch_mode() and torch_api.is_in_tracing_mode():
        obstacle = "a mode that traces or fakes operators"
    if obstacle:
        raise UnsupportedError(f'backend="triton" cannot serve {obstacle}; "auto" leaves that to torch')
    return True


def handles_functions(*tensors: object) -> bool:
    """Whether any is of a subclass that may compute `F.conv2d` and its kin itself, as quantized ones do."""
    for tensor in tensors:
        is_subclass = isinstance(tensor, torch.Tensor) and type(tensor) not in PLAIN_TYPES
        # Under a function mode, as in autograd's tracer, torch says yes of a class that has opted out, too.
        has_opted_out = is_subclass and isinstance(type(tensor).__torch_function__, types.BuiltinFunctionType)  # type: ignore[attr-defined]
        if is_subclass and not has_opted_out and torch.overrides.has_torch_function_unary(tensor):
            return True
    return False


@runs_when_traced
def has_triton() -> bool:
    return _find_triton()


@functools.cache
def _find_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def obstacle_in(tensors: Sequence[torch.Tensor | None], traced: bool = False) -> str | None:
    if torch_api.is_in_transform():
        return "torch.func transforms"
    if traced and is_in_dual_level():
        return "forward-mode differentiation under torch.compile"
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) not in PLAIN_TYPES:
            return f"the tensor subclass {type(tensor).__name__}"
        if tensor.dtype not in KERNEL_DTYPES:
            return f"tensors of {tensor.dtype}"
        if not traced and (
            not torch_api.has_storage(tensor) or tensor.is_neg() or torch_api.is_lazy_zero(tensor)
        ):
            return "tensors whose values do not lie in memory (batched, lazily negated or zero)"
    return None
