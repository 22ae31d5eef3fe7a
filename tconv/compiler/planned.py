"""The operator of a lowered program: a forward pass that names its own kernel, and so needs no cache.

`torch.export.save` stores its arguments, so later releases must read them.
"""

import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from tconv import dynamo_api, memos, settings, torch_api
from tconv.compiler import binding, conv, identity
from tconv.compiler.binding import Arguments, Bound, Buffers
from tconv.compiler.library import SchemaValue, library, room_like
from tconv.eager.autograd import Context
from tconv.errors import ArgumentError, UnsupportedError
from tconv.hardware import gpu
from tconv.launch.family import Candidate
from tconv.launch.layout import VECTOR_BYTES, dense_strides
from tconv.launch.tensors import TensorSpec
from tconv.ops.conv import reference
from tconv.ops.conv.layer import ConvLayer
from tconv.ops.conv.layout import with_layout
from tconv.ops.conv.op import CONV
from tconv.ops.conv_norm.layer import ConvNormLayer
from tconv.ops.conv_norm.op import CONV_NORM
from tconv.runtime import eligibility, fallback
from tconv.runtime.bind import Step, bind
from tconv.runtime.decision import Decision
from tconv.runtime.op import Op
from tconv.tuning import entries

FORMAT_VERSION = 1
OPERANDS = 11
"""x, the weight, the bias, and the four vectors of each norm."""

_steps: dict[tuple[object, ...], Step] = memos.new()


class Planned(NamedTuple):
    """A layer with one pass, and the kernel that serves it."""

    layer: ConvLayer
    eps: tuple[float, ...]
    family: str
    revision: int
    config: dict[str, Any]

    @classmethod
    def of(cls, layer: ConvLayer, eps: Sequence[float], candidate: Candidate) -> "Planned":
        return cls(layer, tuple(eps), candidate.family.name, candidate.family.revision, candidate.config)

    @property
    def text(self) -> str:
        """The layer is a record of a workload."""
        record = self.layer.fields() | {"passes": self.layer.passes}
        versions = {"version": FORMAT_VERSION, "tconv": identity.code_version()}
        return json.dumps(versions | self._asdict() | {"layer": record})

    @property
    def op(self) -> Op:
        return CONV_NORM if isinstance(self.layer, ConvNormLayer) else CONV

    @property
    def problem(self) -> Any:
        problem = self.layer.problem(self.layer.passes[0])
        return problem._replace(eps=self.eps) if self.op is CONV_NORM else problem

    @property
    def given(self) -> list[TensorSpec]:
        """For the operator's first arguments, as far as the pass takes them."""
        return [spec for spec in self.problem.tensors if spec.is_given][:OPERANDS]

    @property
    def result(self) -> TensorSpec:
        return next(spec for spec in self.problem.tensors if not spec.is_given)

    def by_torch(self, *operands: Any) -> Tensor:
        if self.op is CONV_NORM:
            return CONV_NORM.reference(self.problem)(*operands)[0]
        return reference.layer(self.layer.spec)(operands[0], operands[1], operands[2], None)


@functools.lru_cache(4096)
def read(text: str) -> Planned:
    """Its quotes may be single ones: Inductor's `cpp_wrapper` does not escape a string."""
    found = json.loads(text.replace("'", '"'))
    if found["version"] != FORMAT_VERSION:
        raise ArgumentError(f"this program was lowered by tconv {found['tconv']}, and needs that release")
    layer: Any = CONV_NORM.layer(found["layer"]) or CONV.layer(found["layer"])
    return Planned(layer, tuple(found["eps"]), found["family"], found["revision"], found["config"])


def step_of(text: str, device: torch.device) -> Step:
    """Its decision has the kernel once that has passed its check on this GPU. Otherwise PyTorch serves."""
    planned, options = read(text), settings.current()
    if (step := _steps.get(key := (text, device, options))) is not None:
        return step
    op, problem = planned.op, planned.problem
    if not eligibility.serves_at(device, options.backend) or fallback.triton_obstacle(op, options):
        return Step(None, Decision(None, "no kernel runs here"))
    task = op.task(problem)
    if candidate := entries.carried(*planned[2:], task, gpu.info_of(device)):
        decision = Decision(candidate, "lowered")
    else:
        reason = fallback.leave_to_torch(
            task, f"{planned.family} does not suit this GPU; lower it again here"
        )
        decision = Decision(None, reason, has_failed=True)
    with torch_api.without_dispatch_modes():
        step = bind(op, problem, decision, device, options)
    return memos.remember(_steps, key, step) if step.decision.cacheable else step


def _bind(*arguments: SchemaValue) -> Bound:
    text, channels_last = arguments[OPERANDS:]
    planned, device = read(text), arguments[0].device
    specs, (run, decision, _) = planned.given, step_of(text, device)
    for spec, tensor in zip(specs, arguments, strict=False):
        if spec.is_present and (tensor.shape, tensor.dtype, tensor.device) != (
            spec.shape,
            spec.dtype,
            device,
        ):
            raise ArgumentError(
                f"this layer was lowered for a {spec.dtype} tensor {list(spec.shape)} on {device}, and gets "
                f"a {tensor.dtype} tensor {list(tensor.shape)} on {tensor.device}; export and lower it again"
            )
    misfits = [at for at, spec in enumerate(specs) if spec.is_present and not _fits(arguments[at], spec)]

    def by_kernels(into: Buffers, values: Arguments) -> Buffers:
        operands = list(values[: len(specs)])
        for at in misfits:
            operands[at] = values[at].new_empty_strided(specs[at].shape, specs[at].strides).copy_(values[at])
        assert run
        return run(*operands, save_preact=False, into=into)[:1]

    def by_torch(into: Buffers, values: Arguments) -> Buffers:
        with torch.autocast(device.type, enabled=False):
            result = with_layout(planned.by_torch(*values[:OPERANDS]), channels_last)
        return [result.clone() if result.storage_offset() else result]

    return by_kernels if decision.candidate else by_torch


def _fits(tensor: Tensor, spec: TensorSpec) -> bool:
    axes = zip(spec.shape, spec.strides, tensor.stride(), strict=True)
    is_aligned = not spec.aligned or tensor.data_ptr() % VECTOR_BYTES == 0
    return is_aligned and all(size == 1 or wanted == stride for size, wanted, stride in axes)


def _run(*arguments: SchemaValue) -> Tensor:
    (result,) = _bind(*arguments)((), arguments)
    assert result is not None
    return with_layout(result, arguments[-1])


def _fake(x: Tensor, *arguments: SchemaValue) -> Tensor:
    conv.teach_inductor()  # A program from a file gets to Inductor with no other call of tconv's.
    # The plan names only the release that wrote it.
    dynamo_api.key_stored_graphs_by("tconv::planned", identity.code_version())
    text, channels_last = arguments[-2:]
    shape = read(text).result.shape
    return x.new_empty_strided(shape, dense_strides(shape, channels_last))


def _save(ctx: Context, inputs: tuple[SchemaValue, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:OPERANDS])


def _differentiate(ctx: Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """It fails only when it runs, so that a program compiles where gradients are on and never taken."""
    operands = zip(ctx.saved_tensors, ctx.needs_input_grad, strict=False)
    return (
        *(torch.ops.tconv.no_gradient(each, gradient) if due else None for each, due in operands),
        None,
        None,
    )


def _refuse(operand: Tensor, gradient: Tensor) -> NoReturn:
    raise UnsupportedError('a lowered program is for inference; train with torch.compile(backend="tconv")')


_VECTORS = [f"Tensor? {name}{norm}" for norm in ("", "2") for name in ("mean", "variance", "gamma", "beta")]
# `channels_last` is of the result, on which the program may rely. The kernel may have another layout.
library.define(
    f"planned(Tensor x, Tensor weight, Tensor? bias, {', '.join(_VECTORS)}, str plan, "
    "bool channels_last) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
library.impl("planned", _run, "CompositeExplicitAutograd")
binding.binders["planned"] = _bind
torch.library.register_fake("tconv::planned", _fake, lib=library)
torch.library.register_autograd("tconv::planned", _differentiate, setup_context=_save, lib=library)

library.define("no_gradient(Tensor operand, Tensor gradient) -> Tensor")
library.impl("no_gradient", _refuse, "CompositeExplicitAutograd")
torch.library.register_fake("tconv::no_gradient", lambda operand, _: room_like(operand), lib=library)
