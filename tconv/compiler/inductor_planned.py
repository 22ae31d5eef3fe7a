"""How Inductor takes a lowered program's layers. Importing this registers the rules."""

import torch
from torch import Tensor

from tconv import torch_api
from tconv.compiler import cpp, planned
from tconv.compiler.inductor_calls import Call, Untyped, lowered, replaces
from tconv.compiler.library import SchemaValue
from tconv.compiler.planned import OPERANDS
from tconv.hardware import gpu
from tconv.launch.plan import fitted_launches
from tconv.launch.tensors import TensorSpec
from tconv.ops.conv.layout import is_channels_last, with_layout

V, ExternKernel = map(torch_api.inductor, ("V", "ExternKernel"))

_PLANNED = torch.ops.tconv.planned.default


def _has_no_kernel(*arguments: SchemaValue) -> bool:
    """A graph of torch.compile's is kept on disk, so it leaves that question until it runs."""
    if (device := arguments[0].device).type != "cuda":
        return True
    return V.aot_compilation is True and not planned.step_of(arguments[OPERANDS], device).decision.candidate


@replaces(_PLANNED, when=_has_no_kernel)
def _by_torch(*arguments: SchemaValue) -> Tensor:
    text, channels_last = arguments[OPERANDS:]
    return with_layout(planned.read(text).by_torch(*arguments[:OPERANDS]), channels_last)


@torch_api.inductor("register_lowering")(_PLANNED, type_promotion_kind=None)
def _lower(*arguments: Untyped) -> Untyped:
    """The result keeps the kernel's layout, as a convolution's does."""
    plan = planned.read(text := arguments[OPERANDS])
    operands = [*map(_as_the_kernel_takes, arguments, plan.given), *arguments[len(plan.given) : OPERANDS]]
    is_last = is_channels_last(plan.result.shape, plan.result.strides)
    if V.graph.aot_mode:
        return _PackagedCall.results_of(_PLANNED, *operands, text, is_last)
    return lowered(_PLANNED, *operands, text.replace('"', "'"), is_last)


def _as_the_kernel_takes(buffer: Untyped, spec: TensorSpec) -> Untyped:
    return None if buffer is None else ExternKernel.require_exact_strides(buffer, spec.strides)


class _PackagedCall(Call):
    def codegen(self, wrapper: Untyped) -> None:
        text, device, name = self.arguments[OPERANDS], self.get_device(), f"tconv_{self.name}"
        problem, info = planned.read(text).problem, gpu.describe(device)
        candidate = planned.step_of(text, device).decision.candidate
        assert candidate, "Inductor's pattern_matcher is off, and this layer's kernel cannot serve"
        written = wrapper.__dict__.setdefault("tconv_definitions", set())
        for definition in cpp.definitions(name, problem, fitted_launches(problem, candidate, info), info):
            if definition not in written:
                written.add(definition)
                wrapper.header.splice(f"{definition}\n")
        tensors = [*(tensor.codegen_reference() for tensor in self.inputs), self.name]
        wrapper.writeline(f"{name}({', '.join(tensors)});")
