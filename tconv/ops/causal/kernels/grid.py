"""The host's half of a walk along sequences: its configs, its grid, and how it meets each tensor."""

import math
from typing import Any, NamedTuple

from tconv.hardware.device import DeviceInfo
from tconv.launch.family import Config, combinations, nearest_config
from tconv.launch.layout import VECTOR_BYTES, Layout
from tconv.launch.sizes import ceil_div, next_power_of_2
from tconv.launch.tensors import TensorSpec
from tconv.ops.causal.problem import CausalProblem
from tconv.ops.conv.kernels.common.indexing import Divisor, Indexer, is_sequence_first

# A shorter band would spend over a tenth of its loads on its halo.
_LEAST_BAND = 32
# Where tokens are adjacent, so are a warp's bands. This many accesses keep it within a few lines each.
_ACCESSES_A_BAND = {True: 4, False: 12}
_WALKERS_OF_A_CHANNEL = 16
_REGISTERS = 150


class Track(NamedTuple):
    """A tensor of [sequence, channel, token], and how a thread moves its cells."""

    tensor: Any
    outer: Any
    channel: Any
    token: Any
    is_wide: bool
    """Whether one access takes all of a thread's channels."""
    run: int
    """Otherwise, the adjacent tokens of one channel that it takes."""


class ThreadLayout(NamedTuple):
    """A program's threads. Each has `vector` channels, and `across` of them share a band of tokens."""

    threads: int
    across: int
    vector: int
    tokens: int
    """Those of one trip."""
    channels_first: bool
    """Whether neighbouring threads differ in channel, rather than in band."""


class Bands(NamedTuple):
    """How the sequences are cut into bands, of which each walker takes one."""

    channels: Any
    blocks: Divisor
    """Of channels."""
    sequences: Any
    length: Any
    band: Divisor
    each: Divisor
    """The bands of one sequence, unless they are packed."""
    trips: Any
    bounds: Any
    """`cu_seqlens`, or None."""
    bounds_stride: Any
    halvings: Any
    """Those of a search among the bounds."""


def is_token_major(problem: CausalProblem) -> bool:
    x = problem.tensors[0]
    return x.strides[1] == 1 < x.shape[1]


def space(problem: CausalProblem, info: DeviceInfo) -> list[Config]:
    def registers(config: Config) -> float:
        # The filter, the window, and in backward two sums for each tap. Then a trip's loads.
        held = (4 * problem.taps + 2) * max(problem.dtype.itemsize // 4, 1)
        return config["vector"] * (held + config["tokens"] * max(problem.dtype.itemsize * 0.75, 2))

    channels = problem.tensors[0].shape[1]
    vectors = [n for n in (1, 2, 4) if channels % n == 0] if is_token_major(problem) else [1]
    fills = (8, 12, 16, 32) if is_token_major(problem) else (16,)
    rows = combinations(vector=vectors, tokens=(4, 8, 16), warps=(2, 4), warps_per_sm=fills)
    return [row for row in rows if registers(row) <= _REGISTERS or (row["vector"], row["tokens"]) == (1, 4)]


def default(problem: CausalProblem, info: DeviceInfo) -> Config:
    x = problem.tensors[0]
    vector = _layout(x).run_along(x.shape, [1], 4)
    return nearest_config(space(problem, info), vector=vector, tokens=8, warps=4, warps_per_sm=12)


class BandGrid:
    """The arguments that the forward and the backward kernel share."""

    def __init__(self, problem: CausalProblem, config: Config, info: DeviceInfo, has_tail: bool) -> None:
        """With a tail, a walker goes on past its band until its last token's gradient is complete."""
        self._problem, self._config, self.indexer = problem, config, Indexer(problem.layer)
        present = [spec for spec in problem.tensors if spec.is_present]
        self.indexer.widen_for(max(_layout(spec).span(spec.shape) for spec in present))
        (batch, channels, length), vector, tokens = (
            problem.tensors[0].shape,
            config["vector"],
            config["tokens"],
        )
        self.first = min(problem.shift, 0)
        """The first token that an output ends at, or else 0."""
        self._extent = max(length, problem.geometry.y_size[0] + problem.shift) - self.first
        threads, is_first = config["warps"] * info.warp_size, is_token_major(problem)
        widest = info.warp_size if is_first else threads // _WALKERS_OF_A_CHANNEL
        self.thread_layout = ThreadLayout(
            threads, min(next_power_of_2(channels // vector), widest), vector, tokens, is_first
        )
        self.blocks = ceil_div(channels, self.thread_layout.across * vector)

        # Each run of tokens must begin on its boundary, in every band and every trip.
        run = max(self._run(spec) for spec in present if spec.name in ("x", "y", "dy", "dx"))
        self.tail = ceil_div(problem.taps - 1, run) * run if has_tail else 0
        if is_first:
            walkers = (
                info.sms
                * config["warps_per_sm"]
                * info.warp_size
                // (self.blocks * self.thread_layout.across)
            )
            wanted = max(ceil_div(self._extent, max(walkers // batch, 1)), _LEAST_BAND)
        else:
            wanted = _ACCESSES_A_BAND[run > 1] * run
        wanted = min(max(wanted, 2 * problem.taps), self._extent)
        self.trips = ceil_div(wanted + self.tail, tokens)
        self._band, self._unit = self.trips * tokens - self.tail, run

        self._bounds = problem.get("cu_seqlens")
        self._sequences = self._bounds.shape[0] - 1 if self._bounds else batch
        each = self._each = ceil_div(self._extent, self._band)
        walkers = length // self._band + self._sequences + 2 if self._bounds else batch * each
        self.splits = ceil_div(walkers, threads // self.thread_layout.across)

    @property
    def arguments(self) -> dict[str, object]:
        problem, number = self._problem, self.indexer.number
        blocks, band, each = self.indexer.divisors([self.blocks, self._band, self._each])
        bands = Bands(
            number(problem.tensors[0].shape[1]),
            blocks,
            number(self._sequences),
            number(problem.tensors[0].shape[2]),
            band._replace(value=number(self._band, self._unit)),
            each,
            number(self.trips),
            self._bounds,
            number(self._bounds.strides[0] if self._bounds else 0),
            number((self._sequences + 1).bit_length()),
        )
        tracks = {name: self.track(name) for name in ("x", "weight", "bias", "seq_idx", "initial")}
        constants = dict(TAPS=problem.taps, ACTIVATION=problem.activation, WIDE=self.indexer.wide)
        return dict(**tracks, bands=bands, thread_layout=self.thread_layout, **constants)

    def track(self, name: str) -> Track | None:
        if (spec := self._problem.get(name)) is None:
            return None
        # The stride of an axis of one cell is arbitrary, and must not make another binary.
        strides = [stride * (size > 1) for size, stride in zip(spec.shape, spec.strides, strict=True)]
        number, constant, vector = self.indexer.number, self.indexer.constant, self.thread_layout.vector
        if name in ("weight", "bias"):
            return Track(spec, 0, constant(strides[0]), constant(strides[-1]), False, 1)
        if name == "seq_idx":
            return Track(spec, number(strides[0]), 0, 1 if strides[1] == 1 else number(strides[1]), False, 1)
        outer, channel, token = strides
        if channel == 1 and _layout(spec).run_along(spec.shape, [1], vector) == vector:
            step = number(token, vector) if self.indexer.wide or is_sequence_first(strides) else token
            return Track(spec, number(outer, vector), 1, step, True, 1)
        run = self._run(spec) if name in ("x", "y", "dy", "dx") else 1
        return Track(
            spec, number(outer, run), number(channel, run), 1 if token == 1 else number(token), False, run
        )

    def _run(self, spec: TensorSpec) -> int:
        if self._problem.get("cu_seqlens"):
            return 1
        most = min(VECTOR_BYTES // spec.dtype.itemsize, self._config["tokens"])
        lead = self._problem.shift if spec.name == "dy" else 0
        run = math.gcd(_layout(spec).row_alignment(spec.shape, most), self.first, lead)
        # Runs of 2 take as many instructions as single tokens, to within 9%, and would be one more binary.
        return run if run > 2 or run == most else 1


def _layout(spec: TensorSpec) -> Layout:
    return Layout(spec.strides, spec.aligned)
