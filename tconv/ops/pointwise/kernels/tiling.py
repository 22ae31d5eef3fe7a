"""The tiles of the two pointwise families, and a rough model of their cost that picks the defaults."""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

from tconv.hardware.device import DeviceInfo
from tconv.launch.family import Config, combinations
from tconv.launch.latency import LATENCY_CLOCKS
from tconv.launch.sizes import ceil_div, next_power_of_2
from tconv.launch.traffic import DRAM_BYTES, ISSUED, L2_BYTES, LINE_BYTES, Traffic, dot_operands, total
from tconv.ops.conv.kernels.common.reduce import split_steps
from tconv.ops.conv_norm.problem import BATCH
from tconv.ops.pointwise.problem import PointwiseProblem

_WIDTHS = (16, 32, 64, 128, 256, 512)
_RESTS = {"warps": (4, 8), "stages": (2, 3, 4), "programs_per_sm": (1, 2, 3)}
# By `Cost.registers`: those of a default, and those of a tile that is still worth a trial.
_SAFE_REGISTERS, _MOST_REGISTERS = 245, 300
# About as many as those registers leave room for.
_WARPS_PER_SM = 8
# With fewer, warps read their operands one by one.
_DOT_ROWS = 64
# Instructions for each cell.
_PROLOGUE, _THROUGH_NORM = 8, 14
# Off the tensor cores a thread's multiply-adds are unrolled, and it holds their operands.
_MOST_PRODUCTS = 256


class Cost(NamedTuple):
    """Of one launch."""

    programs: int
    warps: int
    splits: int
    """Of the pixels."""
    trips: float
    multiply_adds: int
    instructions: float
    """Both in one trip of one program."""
    traffic: Traffic
    memory_bytes: float
    registers: float
    shared_bytes: int

    def clocks(self, info: DeviceInfo) -> float:
        """The units overlap imperfectly, and the SM that gets one program more than the others decides."""
        share = self.programs / info.sms
        slowness = (0.7 * max(share, 1) + 0.3 * ceil_div(self.programs, info.sms)) / share
        wavefronts, l2_bytes = self.traffic
        trip = (LATENCY_CLOCKS * self.warps / _WARPS_PER_SM, self.instructions / ISSUED)
        on_sms = [
            clocks * slowness
            for clocks in (wavefronts, *(self.programs * self.trips * each for each in trip))
        ]
        units = (*on_sms, l2_bytes / L2_BYTES, self.memory_bytes / DRAM_BYTES)
        return (max(units) + 0.2 * sum(units)) / info.sms


CostOf = Callable[[PointwiseProblem, Config, DeviceInfo], Cost]


def product_sizes(problem: PointwiseProblem) -> tuple[int, int]:
    """The length of the sum, and the result's channels."""
    sizes = problem.geometry.x_channels, problem.geometry.y_channels
    return sizes if problem.is_forward else sizes[::-1]


def pieces_of(problem: PointwiseProblem, config: Config) -> tuple[int, ...]:
    """The widths that cover a block of y's channels."""
    half = config["block_y"] // 2
    rest = next_power_of_2(max(problem.geometry.y_channels - half, _WIDTHS[0]))
    return (half, rest) if rest < half else (2 * half,)


def gives_dx(problem: PointwiseProblem, config: Config) -> bool:
    return config["block_y"] >= problem.geometry.y_channels


def has_sums(problem: PointwiseProblem) -> bool:
    return not problem.is_forward and problem.tensor("sums").is_present


def product_cost(problem: PointwiseProblem, config: Config, info: DeviceInfo) -> Cost:
    m, n, k, warps = config["block_m"], config["block_n"], config["block_k"], config["warps"]
    (depth, columns), size = product_sizes(problem), problem.layer.dtype.itemsize
    tiles, blocks, steps = ceil_div(problem.pixels, m), ceil_div(columns, n), ceil_div(depth, k)
    wanted = tiles if steps > 1 else max(info.sms * config["programs_per_sm"] // blocks, 1)
    splits = ceil_div(tiles, ceil_div(tiles, wanted))
    sources, is_changed = _x_loads(problem) if problem.is_forward else _y_loads(problem)
    sums, reduces = (
        has_sums(problem),
        has_sums(problem) or (problem.is_forward and problem.fusion.after == BATCH),
    )
    # A prologue takes its tile out of shared memory, and puts it back. So does the store.
    step = Traffic((m * k * (sources + is_changed * (sources + 1)) + k * n * (steps > 1)) * size / LINE_BYTES)
    terms = Traffic(is_changed * (steps > 1) * warps * max(k, 32))
    result = Traffic(m * n * size * (3 + 5 * sums) / LINE_BYTES)
    on_chip = total(total(step, terms, dot_operands(size, m, n, k, warps)).times(steps), result)
    ends = Traffic(reduces * 3 * n * min(warps, m // 16), k * n * size * steps).times(splits * blocks)
    memory_bytes = (
        problem.pixels
        * (depth * (1 + (sources > 1 and not problem.is_forward)) + columns * (1 + sums))
        * size
    )
    again = problem.pixels * depth * size * sources * (blocks - 1)
    held = m * n * (5 if sums else 4 if reduces else 1) + m * k * is_changed * (0.5 + sources)
    staged = m * k * sources + (k * n if steps > 1 else m * n * sums)
    return Cost(
        splits * blocks,
        warps,
        splits,
        steps if steps > 1 else tiles / splits,
        m * n * k,
        _PROLOGUE * m * k * is_changed + m * n * (_THROUGH_NORM if sums else _PROLOGUE * reduces) / steps,
        total(on_chip.times(tiles * blocks), ends, Traffic(0, memory_bytes + again)),
        memory_bytes,
        _registers(problem, info, warps, held, 30 * is_changed + n // 4 * problem.layer.bias),
        (config["stages"] * staged + k * n * (steps == 1) + max(m * k, m * n * (1 + sums))) * size,
    )


def backward_cost(problem: PointwiseProblem, config: Config, info: DeviceInfo) -> Cost:
    m, x, warps, pieces = config["block_m"], config["block_x"], config["warps"], pieces_of(problem, config)
    y, size, (x_channels, y_channels) = (
        sum(pieces),
        problem.layer.dtype.itemsize,
        product_sizes(problem)[::-1],
    )
    x_blocks, y_blocks, tiles = ceil_div(x_channels, x), ceil_div(y_channels, y), ceil_div(problem.pixels, m)
    splits, _ = split_steps(problem.layer, info, tiles, x_blocks * y_blocks, config["programs_per_sm"])
    (xs, x_is_changed), (ys, y_is_changed) = _x_loads(problem), _y_loads(problem)
    dx = gives_dx(problem, config)
    sums = dx and has_sums(problem)
    moved = m * x * (xs + x_is_changed * (xs + 1) + 3 * dx) + m * y * (ys + y_is_changed * (ys + 1))
    dots = [(piece, x, m) for piece in pieces] + [(m, x, piece) for piece in pieces] * dx
    if is_turned(problem, config):
        dots = [(columns, rows, depth) for rows, columns, depth in dots]
    reads = (dot_operands(size, *dot, warps).times(1 if dot[0] >= _DOT_ROWS else 3) for dot in dots)
    on_chip = total(Traffic(moved * size / LINE_BYTES), *reads)
    partial_bytes = 2 * splits * x_channels * y_channels * problem.layer.accumulator.itemsize
    memory_bytes = problem.pixels * (x_channels * (1 + dx) + y_channels * ys) * size + partial_bytes
    again = problem.pixels * (x_channels * (y_blocks - 1) + y_channels * ys * (x_blocks - 1)) * size
    # Warps beyond those that the rows need hold the same cells of x again.
    rows = max(x, 16 * warps) if sums and x >= _DOT_ROWS else x
    held = (
        x * y
        + m * rows * (3.3 * sums or 1.5 * x_is_changed * xs + dx)
        + m * y * (1.75 if y_is_changed else 0.25)
    )
    held += x * y * dx * (size > 2)  # Only 16-bit weights stay in shared memory.
    return Cost(
        splits * x_blocks * y_blocks,
        warps,
        splits,
        tiles / splits,
        m * x * y * (1 + dx),
        _PROLOGUE * m * (rows * x_is_changed + y * y_is_changed) + _THROUGH_NORM * m * rows * sums + x * y,
        total(on_chip.times(tiles * x_blocks * y_blocks), Traffic(0, memory_bytes + again)),
        memory_bytes,
        _registers(problem, info, warps, held, 16 * (x_is_changed + len(pieces) * y_is_changed)),
        (config["stages"] * m * (x * xs + y * ys) + x * y * dx + m * (2 * x + y * y_is_changed)) * size,
    )


def is_turned(problem: PointwiseProblem, config: Config) -> bool:
    """Whether the dots give their results transposed, with x's channels as rows.

    Tensor cores want 64 rows, and a row's sum stays within four threads.
    """
    return has_sums(problem) or config["block_x"] > pieces_of(problem, config)[0]


def _x_loads(problem: PointwiseProblem) -> tuple[int, bool]:
    """The tiles that make one of the layer's input, and whether a prologue does."""
    return 1 + problem.fusion.gate, bool(problem.fusion.before or problem.fusion.gate)


def _y_loads(problem: PointwiseProblem) -> tuple[int, bool]:
    """The same for its output's gradient."""
    return (2, True) if problem.fusion.after == BATCH else (1, False)


def _registers(problem: PointwiseProblem, info: DeviceInfo, warps: int, held: float, terms: int) -> float:
    """A thread's, if a program holds so many sums and a thread so many of the channels' terms."""
    return (held / (warps * info.warp_size) + terms) * problem.layer.accumulator.itemsize / 4 + 40


def _widths(channels: int, most: int) -> list[int]:
    return [width for width in _WIDTHS if width <= min(max(next_power_of_2(channels), _WIDTHS[0]), most)]


def _fitting(
    problem: PointwiseProblem, info: DeviceInfo, cost_of: CostOf, configs: Iterable[Config]
) -> list[Config]:
    """The first is the least, and is kept even if it spills."""
    least, *others = configs

    def fits(config: Config) -> bool:
        cost, threads = cost_of(problem, config, info), config["warps"] * info.warp_size
        is_short = (
            problem.dot_type not in ("float32", "float64") or cost.multiply_adds <= _MOST_PRODUCTS * threads
        )
        return is_short and cost.registers <= _MOST_REGISTERS and cost.shared_bytes <= info.shared_bytes

    return [least, *filter(fits, others)]


def product_space(problem: PointwiseProblem, info: DeviceInfo) -> list[Config]:
    depth, columns = product_sizes(problem)
    space = combinations(
        block_m=(32, 64, 128), block_n=_widths(columns, 256), block_k=_widths(depth, 256), **_RESTS
    )
    # Only a program that keeps its weights takes several tiles.
    useful = (config for config in space if config["block_k"] >= depth or config["programs_per_sm"] == 1)
    return _fitting(problem, info, product_cost, useful)


def backward_space(problem: PointwiseProblem, info: DeviceInfo) -> list[Config]:
    x, y = _widths(problem.geometry.x_channels, 256), _widths(problem.geometry.y_channels, 512)
    return _fitting(
        problem, info, backward_cost, combinations(block_m=(16, 32, 64, 128), block_x=x, block_y=y, **_RESTS)
    )


def _cheapest(
    problem: PointwiseProblem,
    info: DeviceInfo,
    space: list[Config],
    clocks: Callable[[Config], float],
    cost_of: CostOf,
) -> Config:
    """Of those with three stages, and with `_WARPS_PER_SM` where a config can ask for that."""

    def rank(config: Config) -> tuple[object, ...]:
        cost, programs = cost_of(problem, config, info), _WARPS_PER_SM // config["warps"]
        is_crowded = programs * cost.shared_bytes > info.shared_bytes
        spills = max(cost.registers, _SAFE_REGISTERS)
        return spills, is_crowded, config["stages"] != 3, clocks(config)

    asks = functools.partial(_fills_an_sm, problem)
    return min(filter(asks, space), key=rank, default=space[0])


def _fills_an_sm(problem: PointwiseProblem, config: Config) -> bool:
    takes_one_tile = "block_k" in config and config["block_k"] < product_sizes(problem)[0]
    return takes_one_tile or config["warps"] * config["programs_per_sm"] == _WARPS_PER_SM


@functools.lru_cache(256)
def product_default(problem: PointwiseProblem, info: DeviceInfo) -> Config:
    def clocks(config: Config) -> float:
        return product_cost(problem, config, info).clocks(info)

    return _cheapest(problem, info, product_space(problem, info), clocks, product_cost)


def backward_default(problem: PointwiseProblem, info: DeviceInfo) -> Config:
    dx_clocks = product_cost(problem, product_default(problem, info), info).clocks(info)

    def clocks(config: Config) -> float:
        return backward_cost(problem, config, info).clocks(info) + dx_clocks * (not gives_dx(problem, config))

    return _cheapest(problem, info, backward_space(problem, info), clocks, backward_cost)
