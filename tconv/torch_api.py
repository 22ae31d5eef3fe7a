"""Every private name of torch's that tconv uses, but for those in `dynamo_api` and `triton_tracing`.

`make test-oldest` and `make test` check them on the oldest and the newest torch that tconv supports.
"""

import contextlib
import functools
import importlib
import os
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.graph import Node

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_CHECKPOINT = "torch.utils.checkpoint"
_INDUCTOR_MODULES = {
    "ExternKernel": "ir",
    "ir": "",
    **dict.fromkeys(
        ("add_needs_realized_inputs", "clone", "fallback_handler", "register_lowering"), "lowering"
    ),
    **dict.fromkeys(("CallFunctionVarArgs", "register_graph_pattern"), "pattern_matcher"),
    "V": "virtualized",
}


# The switches. Where a public name reads one too, it costs the host up to seven times as much.


def may_autocast(tensor: object) -> bool:
    """False only if autocast is off on this tensor's device. torch's quick answer leaves out MPS and more."""
    try:
        return torch._C._is_any_autocast_enabled() or not (tensor.is_cuda or tensor.is_cpu)  # type: ignore[attr-defined]
    except AttributeError:  # It is no tensor.
        return True


def convolutions_use_tf32() -> bool:
    """Whether cuDNN's may."""
    is_on = torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32" and torch._C._get_cudnn_enabled()
    return is_on and not _is_tf32_overridden()


@functools.cache
def _is_tf32_overridden() -> bool:
    """NVIDIA's libraries too read this variable once."""
    return os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"


def cudnn_switches() -> tuple[object, ...]:
    """Those that decide how cuDNN runs a convolution, and so how its result lies and how long it takes."""
    return torch._C._get_cudnn_enabled(), _depthwise_switch(), torch._C._get_cudnn_benchmark()


_depthwise_switch = getattr(torch._C, "_get_cudnn_depthwise_kernel", str)  # torch 2.11 has none.


def is_deterministic() -> bool:
    """Whether the caller has asked for runs that repeat, which a race's noise would spoil."""
    return torch._C._get_deterministic_algorithms() or torch._C._get_cudnn_deterministic()


def convolution_switches() -> tuple[object, ...]:
    """All that a choice of plans depends on."""
    return cudnn_switches(), convolutions_use_tf32(), is_deterministic()


def set_cudnn_benchmark(is_on: bool) -> None:
    torch._C._set_cudnn_benchmark(is_on)


def set_grad_enabled(is_on: bool) -> None:
    torch._C._set_grad_enabled(is_on)


# The thread's modes.


def is_in_transform() -> bool:
    """Whether one of torch.func's is active."""
    return torch._C._are_functorch_transforms_active()


def is_in_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def without_dispatch_modes() -> contextlib.AbstractContextManager[object]:
    """Keeps work that is not the caller's from a mode that counts or replays operators."""
    return torch.utils._python_dispatch._disable_current_modes()


def is_in_function_mode() -> bool:
    """Whether one may change what `F.conv2d` and its kin do, which that of `with torch.device` does not."""
    for depth in range(torch._C._len_torch_function_stack()):
        if type(torch._C._get_function_stack_at(depth)).__name__ != "DeviceContext":
            return True
    return False


def is_in_mode() -> bool:
    """Whether a mode expects to see torch's functions or operators. It must not see a race's, either."""
    if torch._C._len_torch_dispatch_stack():
        return True
    return torch._C._len_torch_function_stack() > 0 and is_in_function_mode()


def is_in_tracing_mode() -> bool:
    """Whether a dispatch mode traces or fakes operators."""
    keys = torch._C._TorchDispatchModeKey
    return any(map(torch._C._get_dispatch_mode, (keys.FAKE, keys.PROXY, keys.FUNCTIONAL)))


def is_in_dual_level() -> bool:
    """Whether forward-mode differentiation is on."""
    return forward_ad._current_level >= 0


# Tensors and modules.


def has_storage(tensor: Tensor) -> bool:
    return torch._C._has_storage(tensor)


def is_lazy_zero(tensor: Tensor) -> bool:
    return tensor._is_zerotensor()


def is_functional(tensor: Tensor) -> bool:
    return torch._is_functional_tensor(tensor)


def is_symbolic(tensor: Tensor) -> bool:
    """Whether it stands for a tensor in a trace, and has no values."""
    if torch._is_functional_tensor(tensor) or not torch._C._has_storage(tensor):
        return True
    return tensor.untyped_storage().device.type == "meta"


def is_fake(tensor: Tensor) -> bool:
    return type(tensor).__name__ == "FakeTensor"


def may_be_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def base_of(view: Tensor) -> Tensor | None:
    return view._base


def map_tensors(function: Callable[[Tensor], object], value: object) -> object:
    """Within tuples, lists, dictionaries and the containers that libraries have registered."""
    return torch.utils._pytree.tree_map_only(Tensor, function, value)


def convolution_classes() -> tuple[type[torch.nn.Module], ...]:
    """Every convolution layer is an instance of one."""
    return (torch.nn.modules.conv._ConvNd,)


def conv_forward_of(layer: Any) -> Callable[..., Tensor]:
    """The method to which a convolution layer's `forward` hands its input, weight and bias."""
    return layer._conv_forward


def pads_of(layer: torch.nn.Module) -> list[int]:
    """A layer's padding as `F.pad` takes it."""
    return layer._reversed_padding_repeated_twice  # type: ignore[return-value]


def change_pads(layer: torch.nn.Module, change: Callable[[list[int]], list[int]]) -> None:
    layer._reversed_padding_repeated_twice = change(pads_of(layer))  # type: ignore[assignment]


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether it has any of its own, forward or backward."""
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    return any([getattr(module, kind) for kind in kinds])  # noqa: C419 (the tracer has no generators here)


def has_global_hooks() -> bool:
    """Whether every module has a forward hook. Those of torch's own tools only look on."""
    for kind in ("_global_forward_hooks", "_global_forward_pre_hooks"):
        for hook in getattr(torch.nn.modules.module, kind).values():
            if not str(getattr(hook, "__module__", "")).startswith("torch."):
                return True
    return False


def buffers_of(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own dictionary of them."""
    return module._buffers


def parameters_of(module: torch.nn.Module) -> dict[str, Any]:
    """The same."""
    return module._parameters


# Autograd's engine.


def may_be_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_in_a_functions_forward() -> bool:
    """Of an `autograd.Function`, as a compiled training graph is. Unlike `no_grad`, it stops tangents too."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def running_node() -> Any:
    """The one whose backward pass this thread is in, or None."""
    return torch._C._current_autograd_node()


def next_node_number() -> int:
    """Each thread numbers the nodes that it adds to the graph."""
    return torch.autograd._get_sequence_nr()


def nodes_since(first: int, result: Tensor) -> list[Any]:
    """Those behind a result that this thread has added since `next_node_number` was `first`."""
    nodes: list[Any] = []
    numbers, pending = range(first, next_node_number()), [result.grad_fn]
    for node in pending:
        if node is not None and node._sequence_nr() in numbers and node not in nodes:
            nodes.append(node)
            pending += [edge for edge, _ in node.next_functions]
    return nodes


def has_saved_tensor_hooks() -> bool:
    """`save_on_cpu` does not count: it gives back what it got."""
    return _owner_of_hooks() not in (None, "torch.autograd.graph")


def may_be_in_checkpoint() -> bool:
    """Whether what is saved now goes to torch's own checkpoint, which compares the shapes of its two runs."""
    return _owner_of_hooks() == _CHECKPOINT


def _owner_of_hooks() -> str | None:
    """The module of the innermost hooks on saved tensors."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return None if hooks is None else getattr(hooks[0], "__module__", None) or ""


def wants_every_gradient() -> bool:
    """False within `autograd.grad` and `backward(inputs=...)`, where `needs_input_grad` may say too much."""
    return torch.autograd._is_checkpoint_valid()


def may_execute(node: Node) -> bool:
    """Whether this backward pass reaches a node. It will not speak of one that has no inputs."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:
        return True


def prelu_backward(gradient: Tensor, preact: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient of the pre-activation, and each cell's term of the slopes' gradient."""
    return torch.ops.aten._prelu_kernel_backward(gradient, preact, slopes)


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`apply`, less the Python that torch 2.11 puts round it for torch.func."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


# The dispatcher.


def casts_convolutions(dispatch_key: str) -> bool:
    """Whether `torch.convolution` is known to follow autocast under this key."""
    return torch._C._dispatch_has_kernel_for_dispatch_key("aten::convolution", dispatch_key)


def gives_channels_last(input: Tensor, weight: Tensor, *arguments: object) -> bool:
    """Whether `torch.convolution` would, for these arguments. Nothing is computed."""
    native: Any = torch._C
    backend = native._select_conv_backend(input, weight, *arguments)
    return native._conv_determine_backend_memory_format(input, weight, backend) != torch.contiguous_format


def decomposition_of(operator: Any) -> Callable[..., Tensor]:
    """An aten operator's own composite kernel, whatever has been registered above it."""
    return functools.partial(operator._op_dk, torch.DispatchKey.CompositeImplicitAutograd)


def below(operator: Any, keys: Any, key: str) -> Callable[..., Any]:
    """What the dispatcher runs for a call with these keys after its kernel at `key`."""
    lower = keys & torch._C._dispatch_keyset_full_after(getattr(torch.DispatchKey, key))
    return functools.partial(operator.redispatch, lower)


def remove_kernels(library: torch.library.Library) -> None:
    library._destroy()


def forget_dispatch(operator: Any) -> None:
    """A tracer remembers which keys of an operator have kernels. If one is gone, it loses gradients."""
    operator._dispatch_cache.clear()


def raw_stream_getter() -> Callable[[int], int]:
    """It gives a GPU's current stream, as the driver knows it."""
    return torch._C._cuda_getCurrentRawStream


def idle_gpu(cycles: int) -> None:
    torch.cuda._sleep(cycles)


# The tracers.


def runs_when_traced(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """`torch.compiler.assume_constant_result`, which would import the tracer, and Triton with it.

    The tracer calls the function, and keeps its answer.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_dynamo_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def is_in_compiler() -> bool:
    """Whether this thread is compiling a graph. The compiler may run real operators, to time them."""
    return torch._guards.TracingContext.try_get() is not None


def without_dynamo(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """`torch.compiler.disable`, but it imports the tracer only when it is called."""
    return torch._disable_dynamo(function)


def break_graph(reason: str) -> None:
    """Within a trace. `fullgraph=True` then fails with the reason."""
    torch._dynamo.graph_break(msg=reason)


def swap_jit_trace(state: object) -> object:
    """Sets the thread's `torch.jit.trace`, and returns the last."""
    before = torch._C._get_tracing_state()
    torch._C._set_tracing_state(state)  # type: ignore[attr-defined]
    return before


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Keeps work that is not the caller's from dispatch modes and from `torch.jit.trace`."""
    with without_dispatch_modes(), contextlib.ExitStack() as after:
        if torch.jit.is_tracing():  # Within an operator, torch refuses even to end no trace.
            after.callback(swap_jit_trace, swap_jit_trace(None))
        yield


def tensor_guard(tensors: Sequence[Tensor]) -> Callable[..., bool] | None:
    """Dynamo's test, in C++, of whether other tensors and the thread's modes are like these."""
    guards: Any = torch._C._dynamo.guards
    fits = guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    return fits if fits(*tensors) else None


def last_patterns(stage: str) -> Any:
    """Inductor's last set of patterns for the "joint_graph" of a step, or for each "post_grad" graph."""
    return importlib.import_module(f"torch._inductor.fx_passes.{stage}").pass_patterns[-1]


def inductor(name: str) -> Any:
    """Imports Inductor."""
    if not _INDUCTOR_MODULES[name]:
        return importlib.import_module(f"torch._inductor.{name}")
    return getattr(importlib.import_module(f"torch._inductor.{_INDUCTOR_MODULES[name]}"), name)


def as_external_call(operator: Any, *arguments: object) -> tuple[Any, ...]:
    """Within a lowering: examples of the results, the tensors, the other values, and what joins those two."""
    found = inductor("ExternKernel").process_kernel(operator, *arguments)
    return tuple(found if isinstance(found, tuple) else vars(found).values())[:4]  # A tuple in torch 2.11.


def is_entry_of_compile(frame: types.FrameType) -> bool:
    """Whether this is the code of `torch.compile` that wraps its argument."""
    return frame.f_globals.get("__name__") == "torch._dynamo.eval_frame"
