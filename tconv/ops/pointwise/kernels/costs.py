"""The grids of the two pointwise kernels, and a rough model of what a config needs and costs."""

from typing import NamedTuple

from tconv.hardware.device import DeviceInfo
from tconv.launch.family import Config
from tconv.launch.latency import LATENCY_CLOCKS
from tconv.launch.sizes import ceil_div, next_power_of_2
from tconv.launch.traffic import DRAM_BYTES, ISSUED, L2_BYTES, LINE_BYTES, Traffic, dot_operands, total
from tconv.ops.conv.kernels.common.reduce import split_steps
from tconv.ops.conv_norm.problem import BATCH
from tconv.ops.pointwise.problem import PointwiseProblem

LEAST_WIDTH = 16
"""Of a dot."""
WARPS_PER_SM = 8
"""About as many as the kernels' registers leave room for."""
# With fewer, warps read their operands one by one.
_DOT_ROWS = 64
# Instructions for each cell.
_PROLOGUE, _THROUGH_NORM = 8, 14


class Needs(NamedTuple):
    """Those of one program. They bound the space, so no batch or spatial size changes them."""

    multiply_adds: int
    """In one trip."""
    registers: float
    """Of a thread."""
    shared_bytes: int


class Cost(NamedTuple):
    """Of one launch."""

    programs: int
    splits: int
    """Of the pixels."""
    trips: float
    instructions: float
    """In one trip of one program."""
    traffic: Traffic
    memory_bytes: float

    def clocks(self, warps: int, info: DeviceInfo) -> float:
        """The units overlap imperfectly, and the SM that gets one program more than the others decides."""
        share, trips = self.programs / info.sms, self.programs * self.trips
        slowness = (0.7 * max(share, 1) + 0.3 * ceil_div(self.programs, info.sms)) / share
        waiting, issuing = trips * LATENCY_CLOCKS * warps / WARPS_PER_SM, trips * self.instructions / ISSUED
        units = [clocks * slowness for clocks in (self.traffic.wavefronts, waiting, issuing)]
        units += [self.traffic.l2_bytes / L2_BYTES, self.memory_bytes / DRAM_BYTES]
        return (max(units) + 0.2 * sum(units)) / info.sms


class _Operand(NamedTuple):
    """The layer's input, or its output's gradient."""

    loads: int
    """The tiles that make one of its."""
    has_prologue: bool

    @classmethod
    def pair(cls, problem: PointwiseProblem) -> tuple["_Operand", "_Operand"]:
        before, after, gate = problem.fusion
        return cls(1 + gate, bool(before or gate)), cls(1 + (after == BATCH), after == BATCH)

    @property
    def moves(self) -> int:
        """Through L1. A prologue takes its tiles out of shared memory, and puts one back."""
        return self.loads + self.has_prologue * (self.loads + 1)


def product_sizes(problem: PointwiseProblem) -> tuple[int, int]:
    """The length of the sum, and the result's channels."""
    sizes = problem.geometry.x_channels, problem.geometry.y_channels
    return sizes if problem.is_forward else sizes[::-1]


def keeps_weights(problem: PointwiseProblem, config: Config) -> bool:
    return config["block_k"] >= product_sizes(problem)[0]


def _has_moments(problem: PointwiseProblem) -> bool:
    return problem.is_forward and problem.fusion.after == BATCH


def product_needs(problem: PointwiseProblem, config: Config, info: DeviceInfo) -> Needs:
    m, n, k, keeps = config["block_m"], config["block_n"], config["block_k"], keeps_weights(problem, config)
    (loads, has_prologue), sums = _Operand.pair(problem)[not problem.is_forward], problem.has_sums
    held = m * n * (5 if sums else 4 if _has_moments(problem) else 1) + m * k * has_prologue * (0.5 + loads)
    staged = m * k * loads + (m * n * sums if keeps else k * n)
    shared = config["stages"] * staged + k * n * keeps + max(m * k, m * n * (1 + sums))
    registers = _registers(problem, config, info, held, 30 * has_prologue + n // 4 * problem.layer.bias)
    return Needs(m * n * k, registers, shared * problem.layer.dtype.itemsize)


def product_cost(problem: PointwiseProblem, config: Config, info: DeviceInfo) -> Cost:
    m, n, k, warps = config["block_m"], config["block_n"], config["block_k"], config["warps"]
    (depth, columns), size, sums = product_sizes(problem), problem.layer.dtype.itemsize, problem.has_sums
    source, reduces = _Operand.pair(problem)[not problem.is_forward], sums or _has_moments(problem)
    tiles, blocks, steps = ceil_div(problem.pixels, m), ceil_div(columns, n), ceil_div(depth, k)
    wanted = tiles if steps > 1 else max(info.sms * config["programs_per_sm"] // blocks, 1)
    splits = ceil_div(tiles, ceil_div(tiles, wanted))

    # A step that loads its own weights loads the terms of its own channels too.
    own = (steps > 1) * (k * n * size / LINE_BYTES + source.has_prologue * warps * max(k, 32))
    step = total(Traffic(m * k * source.moves * size / LINE_BYTES + own), dot_operands(size, m, n, k, warps))
    tile = total(step.times(steps), Traffic(m * n * size * (3 + 5 * sums) / LINE_BYTES))
    program = Traffic(reduces * 3 * n * min(warps, m // 16), k * n * size * steps)
    # A gate is small enough to stay in L2.
    memory_bytes = (
        problem.pixels * size * (depth * (1 if problem.is_forward else source.loads) + columns * (1 + sums))
    )
    from_l2 = Traffic(0, memory_bytes + problem.pixels * size * depth * source.loads * (blocks - 1))
    return Cost(
        splits * blocks,
        splits,
        steps if steps > 1 else tiles / splits,
        _PROLOGUE * m * k * source.has_prologue
        + m * n * (_THROUGH_NORM if sums else _PROLOGUE * reduces) / steps,
        total(tile.times(tiles * blocks), program.times(splits * blocks), from_l2),
        memory_bytes,
    )


def pieces_of(problem: PointwiseProblem, config: Config) -> tuple[int, ...]:
    """The widths that cover a block of y's channels."""
    half = config["block_y"] // 2
    rest = next_power_of_2(max(problem.geometry.y_channels - half, LEAST_WIDTH))
    return (half, rest) if rest < half else (2 * half,)


def gives_dx(problem: PointwiseProblem, config: Config) -> bool:
    return config["block_y"] >= problem.geometry.y_channels


def is_turned(problem: PointwiseProblem, config: Config) -> bool:
    """Whether the dots give their results transposed, with x's channels as rows.

    Tensor cores want 64 rows, and a row's sum stays within four threads.
    """
    return problem.has_sums or config["block_x"] > pieces_of(problem, config)[0]


def _held_rows(config: Config, has_sums: bool) -> int:
    """Warps beyond those that x's channels need hold the same cells again."""
    x = config["block_x"]
    return max(x, 16 * config["warps"]) if has_sums and x >= _DOT_ROWS else x


def backward_needs(
    problem: PointwiseProblem, config: Config, info: DeviceInfo, with_sums: float = 3.3
) -> Needs:
    """`with_sums` is the registers for each cell of x where the kernel sums for the norm before it."""
    m, x, y = config["block_m"], config["block_x"], sum(pieces := pieces_of(problem, config))
    source, gradient = _Operand.pair(problem)
    dx, size = gives_dx(problem, config), problem.layer.dtype.itemsize
    sums = dx and problem.has_sums
    # Only 16-bit weights stay in shared memory.
    held = x * y * (1 + (dx and size > 2)) + m * y * (1.75 if gradient.has_prologue else 0.25)
    for_each_cell = with_sums if sums else 1.5 * source.has_prologue * source.loads + dx
    held += m * _held_rows(config, sums) * for_each_cell
    terms = 16 * (source.has_prologue + len(pieces) * gradient.has_prologue)
    shared = config["stages"] * m * (x * source.loads + y * gradient.loads)
    shared += x * y * dx + m * (2 * x + y * gradient.has_prologue)
    return Needs(m * x * y * (1 + dx), _registers(problem, config, info, held, terms), shared * size)


def backward_cost(problem: PointwiseProblem, config: Config, info: DeviceInfo) -> Cost:
    m, x, y = config["block_m"], config["block_x"], sum(pieces := pieces_of(problem, config))
    source, gradient = _Operand.pair(problem)
    dx, size = gives_dx(problem, config), problem.layer.dtype.itemsize
    (y_channels, x_channels), sums = product_sizes(problem), dx and problem.has_sums
    x_blocks, y_blocks, tiles = ceil_div(x_channels, x), ceil_div(y_channels, y), ceil_div(problem.pixels, m)
    splits, _ = split_steps(problem.layer, info, tiles, x_blocks * y_blocks, config["programs_per_sm"])

    dots = [(piece, x, m) for piece in pieces] + [(m, x, piece) for piece in pieces] * dx
    if is_turned(problem, config):
        dots = [(columns, rows, depth) for rows, columns, depth in dots]
    trip = total(
        Traffic(m * (x * (source.moves + 3 * dx) + y * gradient.moves) * size / LINE_BYTES),
        *(dot_operands(size, *dot, config["warps"]).times(1 if dot[0] >= _DOT_ROWS else 3) for dot in dots),
    )
    memory_bytes = problem.pixels * size * (x_channels * (1 + dx) + y_channels * gradient.loads)
    memory_bytes += 2 * splits * x_channels * y_channels * problem.layer.accumulator.itemsize
    again = (
        problem.pixels * size * (x_channels * (y_blocks - 1) + y_channels * gradient.loads * (x_blocks - 1))
    )
    for_x = _held_rows(config, sums) * (_PROLOGUE * source.has_prologue + _THROUGH_NORM * sums)
    return Cost(
        splits * x_blocks * y_blocks,
        splits,
        tiles / splits,
        m * (for_x + y * _PROLOGUE * gradient.has_prologue) + x * y,
        total(trip.times(tiles * x_blocks * y_blocks), Traffic(0, memory_bytes + again)),
        memory_bytes,
    )


def _registers(problem: PointwiseProblem, config: Config, info: DeviceInfo, held: float, terms: int) -> float:
    """If a program holds so many sums, and a thread so many of the channels' terms."""
    return (held / (config["warps"] * info.warp_size) + terms) * problem.layer.accumulator.itemsize / 4 + 40
