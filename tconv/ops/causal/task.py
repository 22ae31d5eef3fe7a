"""The passes of short filters as the tuner and the check see them. Importing this imports Triton."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from tconv.cache.entry import Entry
from tconv.hardware.device import DeviceInfo
from tconv.launch.floor import floor_us
from tconv.launch.tensors import TensorSpec
from tconv.ops.causal import kernels
from tconv.ops.causal import reference as causal_reference
from tconv.ops.causal.key import key_of
from tconv.ops.causal.problem import CAUSAL, OPERANDS, STATES, UPDATE, CausalProblem
from tconv.ops.conv import blocks, names, reference
from tconv.ops.conv.activation import differentiate
from tconv.ops.conv.key import ConvKey
from tconv.ops.conv.problem import ConvSpec
from tconv.tuning.family_task import ByName, FamilyTask
from tconv.tuning.task import Expected, Inputs, Run

_OF_TOKENS = ("x", "y", "dy", "dx")
_OF_CHANNELS = ("weight", "bias", "dw", "dbias")
_INDICES = ("seq_idx", "cu_seqlens", "cache_seqlens", "state_indices")
# A smaller copy keeps each size's remainder, and so every alignment.
_TOKENS, _CHANNELS = 128, 32


@dataclasses.dataclass(frozen=True)
class CausalTask(FamilyTask[CausalProblem]):
    FAMILIES = kernels.FAMILIES

    @functools.cached_property
    def key(self) -> ConvKey:
        return key_of(self.problem)

    @property
    def layer_name(self) -> str:
        return f"{self.key.layer_name}_i{self.problem.tensors[0].shape[2]}"

    def may_borrow(self, entry: Entry) -> bool:
        """Only a config is taken, so any call of this filter is a guide, and so is a plain layer."""
        return isinstance(entry.key, ConvKey) and self.key.is_kin(entry.key)

    @property
    def cells(self) -> int:
        return math.prod(self.problem.tensors[0].shape[::2])

    def floor_us(self, info: DeviceInfo) -> float:
        return floor_us(self.problem, info)

    def scale_of(self, spec: TensorSpec) -> float:
        """Keeps the sums near 1, and dw within float16."""
        return {"weight": self.problem.taps**-0.5, "dy": self.cells**-0.25, "dfinal": self.cells**-0.25}.get(
            spec.name, 1.0
        )

    def tolerance(self, run: Run, dtype: torch.dtype) -> float:
        """The sums follow x, also where a result has more bits."""
        accumulator = torch.promote_types(self.problem.dtype, torch.float32)
        return max(super().tolerance(run, dtype), super().tolerance(run, accumulator))

    def draw(self, spec: TensorSpec, generator: torch.Generator) -> Tensor:
        """Indices make short and empty sequences, some are out of range, and some repeat."""
        if spec.name not in _INDICES:
            return super().draw(spec, generator)
        length, device = self.problem.tensors[0].shape[2], generator.device
        random = functools.partial(torch.randint, size=spec.shape, generator=generator, device=device)
        if spec.name == "seq_idx":
            values = (random(5) == 0).cumsum(1) % 7 - 1
        elif spec.name == "state_indices":
            pool = self.problem.tensor("state").shape[0]
            rows = torch.tensor([pool - 1, -1, pool - 1, 0, pool], device=device)
            values = torch.cat([rows, random(pool)])[: spec.elements]
        else:
            values = random(length + 1 if spec.name == "cu_seqlens" else 1000).sort().values
        room = super().draw(
            spec._replace(dtype=torch.float32 if spec.dtype.itemsize == 4 else torch.float64), generator
        )
        # A stride of 0 makes several cells one, so the values go through the distinct ones.
        distinct = tuple(slice(None if stride else 1) for stride in spec.strides)
        room.view(spec.dtype)[distinct] = values[distinct].to(spec.dtype)
        return room.view(spec.dtype)

    def expected(self, inputs: Inputs) -> Iterable[Expected]:
        """In float64, a few channels at a time. A channel's sums are judged beside all the others'."""
        given, problem = self.by_name(inputs), self.problem
        sums: dict[str, list[Tensor]] = {}
        for some in blocks.channel_slices(problem.tensors[0].shape[1], self.cells):
            parts = {name: _channels_of(name, tensor, some) for name, tensor in given.items()}
            for name, values in _expected(problem, parts).items():
                if values is not None and name in _OF_CHANNELS:
                    sums.setdefault(name, []).append(values)
                elif values is not None:
                    yield Expected(name, values, (slice(None), some))
        for name, values_of_each in sums.items():
            if spec := problem.get(name):
                yield Expected(name, torch.cat(values_of_each).view(spec.shape))

    def smaller(self) -> Iterator["CausalTask"]:
        return (CausalTask(_shrunken(self.problem, channels)) for channels in (_CHANNELS, 2**62))


@dataclasses.dataclass(frozen=True)
class BackwardTask(CausalTask):
    """The one-pass backward of a plain layer, which must beat torch's."""

    @property
    def spec(self) -> ConvSpec:
        return cast(ConvSpec, self.problem.spec)

    @property
    def layer_name(self) -> str:
        return names.layer_name(self.spec)

    @property
    def has_rival(self) -> bool:
        return True

    def may_borrow(self, entry: Entry) -> bool:
        return entry.key.identity == self.key.identity

    def exact_shape(self) -> list[object]:
        return self.problem.layer.exact_shape

    def baseline(self, inputs: Inputs) -> Callable[[], object]:
        (x, weight, bias, *_, dy, _), problem = cast(list[Tensor], inputs), self.problem
        weight, activation = weight.unsqueeze(1), self.spec.activation if problem.activation else None
        preact = reference.bind(self.spec, "fprop")(x, weight, bias) if activation else dy
        dgrad, wgrad = reference.bind(self.spec, "dgrad"), reference.bind(self.spec, "wgrad")
        of_weights = reference.with_bias_gradient(wgrad) if problem.get("dbias") else wgrad

        def run() -> object:
            gradient = differentiate(activation, dy, preact, None, False)[0] if activation else dy
            return dgrad(gradient, weight, None), of_weights(x, gradient, None)

        return run


def _channels_of(name: str, tensor: Tensor, some: slice) -> Tensor:
    if name in _INDICES:
        return tensor
    return (tensor[some] if name in _OF_CHANNELS else tensor[:, some]).to(torch.float64, copy=True)


def _expected(problem: CausalProblem, given: ByName) -> dict[str, Tensor | None]:
    x, activation = given["x"], problem.activation
    if problem.kind == STATES:
        return {
            "final": causal_reference.last_tokens(x, given["cu_seqlens"], problem.tensor("final").shape[2])
        }
    if problem.kind == UPDATE:
        bias, lengths, slots = map(given.get, ("bias", "cache_seqlens", "state_indices"))
        y = causal_reference.update(x, given["state"], given["weight"], bias, lengths, slots, activation)
        return {"y": y, "state": given["state"]}
    operands = causal_reference.Sequences._make(map(given.get, OPERANDS))
    if problem.kind == CAUSAL:
        return dict(
            zip(
                ("y", "final"),
                causal_reference.forward(operands, activation, bool(problem.get("final"))),
                strict=True,
            )
        )
    # With zeros round x and dy, any padding is causal.
    dy, lead = given["dy"], max(-problem.shift, 0)
    length = max(x.shape[2], dy.shape[2] + problem.shift) + lead
    padded, dy = (
        F.pad(tensor, (at, length - at - tensor.shape[2]))
        for tensor, at in ((x, lead), (dy, lead + problem.shift))
    )
    bias = given.get("bias", x.new_zeros(x.shape[1]))
    dx, *others = causal_reference.backward(
        operands._replace(x=padded, bias=bias), activation, dy, given.get("dfinal")
    )
    return {
        "dx": dx[..., lead : lead + x.shape[2]],
        **dict(zip(("dw", "dbias", "dinitial"), others, strict=True)),
    }


def _shrunken(problem: CausalProblem, least_channels: int) -> CausalProblem:
    """With the same strides."""
    (batch, channels, length), is_packed = problem.tensors[0].shape, bool(problem.get("cu_seqlens"))
    channels = min(channels, least_channels + channels % least_channels)
    outputs = problem.geometry.y_size[0]
    dropped = max(min(length, outputs) // _TOKENS - 1, 0) * _TOKENS
    batch, most_sequences = min(batch, 3), 8 if is_packed else 3

    def shape_of(spec: TensorSpec) -> tuple[int, ...]:
        name, (first, *rest) = spec.name, spec.shape
        if name in _OF_TOKENS:
            return batch, channels, rest[1] - dropped
        if name in _OF_CHANNELS:
            return channels, *rest
        if name in _INDICES:
            return (
                (min(first, most_sequences + 1),)
                if name == "cu_seqlens"
                else (batch, *(n - dropped for n in rest))
            )
        return min(first, most_sequences), channels, rest[1]

    tensors = (spec._replace(shape=shape_of(spec)) if spec.is_present else spec for spec in problem.tensors)
    return problem._replace(tensors=tuple(tensors))
