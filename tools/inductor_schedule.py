"""What Inductor would run on a GPU for one step, by its scheduler. Nothing is compiled or run.

With `cuda` tensors, as on the simulator, the schedule is the real one. With CPU tensors it is an imitation.
"""

import contextlib
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._inductor import config, decomposition, ir
from torch._inductor.graph import GraphLowering
from torch._prims_common import suggest_memory_format


class Schedule:
    """Of the forward and the backward graph together."""

    def __init__(self) -> None:
        self.bytes = 0
        """What each kernel and operator reads and writes, once each. An operator's scratch is not seen."""
        self.operators: list[str] = []
        self.is_channels_last: bool | None = None
        self.layers_last: set[bool] = set()
        """Whether the input of each of tconv's operators is channels-last."""

    def add(self, graph: Any) -> None:
        graph.init_wrapper_code()
        graph._update_scheduler()
        if not graph.is_backward:
            self.is_channels_last = graph.layout_opt
        for node in graph.scheduler.nodes:
            self.bytes += node.get_read_write_buffers_sizes()
            if node.is_extern() and node.node.op_overload:
                self.operators.append(str(node.node.op_overload).removesuffix(".default"))
                if self.operators[-1].startswith("tconv."):
                    self.layers_last.add(node.node.inputs[0].get_stride()[1] == 1)

    def count(self, *names: str) -> tuple[int, ...]:
        return tuple(self.operators.count(name) for name in names)


class _Scheduled(BaseException):
    pass


def schedule(
    model: torch.nn.Module, x: Tensor, training: bool, dynamic: bool = False, **named: Any
) -> Schedule:
    """`named` goes to `torch.compile`."""
    found = Schedule()

    def instead_of_compiling(graph: Any) -> object:
        found.add(graph)
        if graph.is_backward or not training:
            raise _Scheduled
        graph.cache_key, graph.cache_path, graph.cache_linemap = "", "", []
        return types.SimpleNamespace(call=lambda inputs: None)

    torch.compiler.reset()
    with (
        contextlib.nullcontext() if x.is_cuda else _imitating_a_gpu(),
        config.patch(force_disable_caches=True, compile_threads=1),
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
        mock.patch.object(GraphLowering, "compile_to_module", instead_of_compiling),
        torch.set_grad_enabled(training),
        contextlib.suppress(_Scheduled),
    ):
        compiled = torch.compile(model.train(training), fullgraph=True, dynamic=dynamic, **named)
        compiled(x.detach().requires_grad_(training))
    return found


@contextlib.contextmanager
def _imitating_a_gpu() -> Iterator[None]:
    def cudnns_layout(x: Tensor, weight: Tensor, backend: object) -> torch.memory_format:
        formats = {suggest_memory_format(x), suggest_memory_format(weight)} - {torch.contiguous_format}
        return formats.pop() if formats else torch.contiguous_format

    with (
        config.patch(cpu_backend="triton", disable_padding_cpu=False),
        # With oneDNN, Inductor runs every CPU model channels-last.
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        mock.patch.object(torch._C, "_conv_determine_backend_memory_format", cudnns_layout),
        mock.patch.object(ir, "is_cpu", lambda device: False),
        mock.patch.object(decomposition, "is_gpu", lambda device: True),
    ):
        yield
