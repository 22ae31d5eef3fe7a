"""The private names of torch.compile's that the backend and the model tools use."""

import contextlib
import contextvars
import copy
import functools
import importlib
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

# The body of such an operator must be one graph.
_CONTROL_FLOW = ("cond", "while_loop", "scan", "associative_scan", "map_impl", "invoke_subgraph")

_has_left = contextvars.ContextVar("tconv.has_left_the_pool", default=False)


def inductor_backend(mode: str | None, options: dict[str, Any]) -> Callable[..., Any]:
    """What `torch.compile` would call for these, with its checks of them."""
    return torch._TorchCompileInductorWrapper(mode, options, None)


def marking_as_cacheable(functions: Sequence[Callable[..., Any]], options: dict[str, Any]) -> dict[str, Any]:
    """The option of Inductor's under which a traced graph with these functions is kept on disk."""
    option = "unsafe_marked_cacheable_functions"
    marked = options.get(option, getattr(importlib.import_module("torch._inductor.config"), option))
    return {option: marked | {f"{function.__module__}.{function.__name__}": "" for function in functions}}


def key_stored_graphs_by(name: str, key: str) -> None:
    """From now on, the process finds only those graphs on disk that were compiled under the same key."""
    config: Any = importlib.import_module("torch._inductor.config")
    # torch would miss a change in place.
    config.unsafe_marked_cacheable_functions = config.unsafe_marked_cacheable_functions | {name: key}


def guard_on(module: str, *attributes: str) -> None:
    """Within a backend: has the code that is being compiled hold only while this value stays as it is."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource

    if tracer := _tracer():
        source = functools.reduce(AttrSource, attributes, tracer.import_source(module))
        install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))


def _tracer() -> Any:
    """The one that is at work on this thread, or None."""
    module = sys.modules.get("torch._dynamo.symbolic_convert")
    return module and getattr(module.tls, "current_tx", None)


@contextlib.contextmanager
def forgetting_sizes() -> Iterator[None]:
    """Dynamo forgets the sizes that it meets in a block, or it would take them for sizes that vary."""
    profiles: Any = importlib.import_module("torch._dynamo.pgo")
    sizes = copy.deepcopy(profiles._CODE_STATE)
    try:
        yield
    finally:
        profiles._CODE_STATE = sizes


@contextlib.contextmanager
def outside_the_budget() -> Iterator[None]:
    """The graphs that Dynamo compiles in a block stay in use, but do not count against `recompile_limit`.

    It counts only those that were compiled for the same objects, so each is given one that no frame has.
    """
    before = _guards_of_all_graphs()
    try:
        yield
    finally:
        for key, guards in _guards_of_all_graphs().items():
            if key not in before:
                guards.id_matched_objs["tconv's observed step"] = weakref.ref(outside_the_budget)


def _guards_of_all_graphs() -> dict[int, Any]:
    codes = [code() for code in importlib.import_module("torch._dynamo.convert_frame").input_codes.seen]
    frames: Any = torch._C._dynamo.eval_frame
    entries = (entry for code in codes if code for entry in frames._debug_get_cache_entry_list(code))
    return {id(entry.guard_manager): entry.guard_manager for entry in entries}


@contextlib.contextmanager
def outside_the_graphs_pool(device: torch.device) -> Iterator[None]:
    """Under `mode="reduce-overhead"` a first step allocates from the graphs' pool, which never shrinks."""
    trees: Any = sys.modules.get("torch._inductor.cudagraph_trees")
    native: Any = torch._C
    # On a thread that has no trees, torch 2.11 fails when it is asked for one.
    has_trees = trees and device.type == "cuda" and native._is_key_in_tls("tree_manager_containers")
    manager = has_trees and trees.get_manager(device.index, create_if_none_exists=False)
    if not (manager and manager.stream == torch.cuda.current_stream(device) and not _has_left.get()):
        yield
        return
    pool, left = (device.index, manager.cuda_graphs_thread_pool), _has_left.set(True)
    native._cuda_endAllocateToPool(*pool)
    try:
        yield
    finally:
        native._cuda_beginAllocateCurrentThreadToPool(*pool)
        native._cuda_releasePool(*pool)  # Beginning has counted one more user.
        _has_left.reset(left)


def is_compiled_by(module: torch.nn.Module, backend: Callable[..., object]) -> bool:
    """Whether it is what `torch.compile` returns for this backend, or its own `compile` was given that."""
    if (in_place := getattr(module, "_compiled_call_impl", None)) and inspect.isfunction(in_place):
        cells = dict(zip(in_place.__code__.co_freevars, in_place.__closure__ or (), strict=True))
        return "callback" in cells and _leads_to(cells["callback"].cell_contents, backend)
    return _leads_to(getattr(getattr(module, "dynamo_ctx", None), "callback", None), backend)


def _leads_to(callback: object, backend: Callable[..., object]) -> bool:
    while hasattr(callback, "_torchdynamo_orig_backend"):
        callback = callback._torchdynamo_orig_backend
    return backend in (callback, getattr(callback, "compiler_fn", None))


def never_compile(function: Callable[..., object]) -> None:
    """Dynamo leaves the function's frames alone, and all that they call. That costs a call nothing."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def may_break_graph() -> bool | None:
    """Whether Dynamo's trace would go on after a graph break. None if it is not tracing."""
    if (tracer := _tracer()) is None:
        return None
    within = {getattr(subtracer.source_target, "__name__", None) for subtracer in tracer.output.tracers}
    is_whole = tracer.one_graph or tracer.output.current_tx.error_on_graph_break
    return not is_whole and within.isdisjoint(_CONTROL_FLOW)


def unversioned(tensor: Tensor) -> contextlib.AbstractContextManager[object]:
    """Autograd does not count the block's changes, as it does not count a batch norm's own to its buffers."""
    return torch.autograd._unsafe_preserve_version_counter(tensor)


def pad_function() -> object:
    """What a graph has for `F.pad`."""
    return torch._C._nn.pad


def frozen_norm_operator() -> object:
    """What a decomposed program has for a batch norm with running statistics."""
    return torch.ops.aten._native_batch_norm_legit_no_training


def name_of(operator: Any) -> str:
    """Without its library or its overload."""
    return operator._opname


def is_changed_by(operator: Any) -> list[bool]:
    """For each of its arguments."""
    return [bool(each.alias_info and each.alias_info.is_write) for each in operator._schema.arguments]


def checkpointed_body(node: Node) -> str | None:
    """The attribute that holds the graph of a checkpointed block, if the node runs one."""
    is_checkpoint = getattr(node.target, "__name__", None) == "tag_activation_checkpoint"
    return str(node.args[0].target) if is_checkpoint and isinstance(node.args[0], Node) else None


def is_transforming(node: Node) -> bool:
    """Whether it begins a transform of torch.func's, or forward-mode differentiation."""
    return getattr(node.target, "__name__", "").endswith(("_increment_nesting", "dual_level", "make_dual"))


def fakes_a_plain_tensor(example: Tensor) -> bool:
    return type(example).__name__ == "FakeTensor" and example.layout is torch.strided
