"""The plans of `gemm_gather`: which operands to copy first, and what to fold into its columns."""

import functools
import math
from typing import NamedTuple

from tconv.device import Device
from tconv.kernels.epilogue import epilogue_of
from tconv.kernels.family import Config, Family, combinations
from tconv.kernels.gemm import tiles
from tconv.kernels.gemm.gather import Axis, Shape, Tile, gemm_gather
from tconv.kernels.indexing import Indexer
from tconv.kernels.launch import Launch, ceil_div
from tconv.kernels.relayout import Operands, is_adjacent, with_adjacent
from tconv.layout import VECTOR_BYTES
from tconv.problem import Problem

_MOST_FOLDED_PHASES = 64


class _Gemm(NamedTuple):
    """A problem as a GEMM, whatever the tile."""

    axes: tuple[Axis, ...]
    shape: Shape
    phase_size: list[int]
    pixels: int
    columns: int
    depths: list[int]
    """The length of the sum, for each phase in the grid that has any taps."""

    def programs(self, config: Config) -> int:
        tiles = ceil_div(self.pixels, config["block_m"]) * ceil_div(self.columns, config["block_n"])
        return tiles * self.shape.blocks * self.shape.grid_phases

    def mean_steps(self, config: Config) -> float:
        return sum(ceil_div(depth, config["block_k"]) for depth in self.depths) / self.shape.grid_phases


def _gemm(problem: Problem, fold: int, pack: int) -> _Gemm:
    geometry, transposed = problem.geometry, problem.kind == "dgrad"
    axes = []
    for taps, stride, dilation, padding in zip(
        geometry.kernel, geometry.stride, geometry.dilation, geometry.padding, strict=True
    ):
        if transposed:
            common = math.gcd(stride, dilation)
            inverse, crop = pow(dilation // common, -1, stride // common), padding % stride if fold else 0
            axes.append(
                Axis(stride, 1, -dilation // common, stride // common, taps, padding, dilation, inverse, crop)
            )
        else:
            axes.append(Axis(1, stride, dilation, 1, taps, padding, dilation, 0, 0))
    widths = (geometry.y_width, geometry.x_width) if transposed else (geometry.x_width, geometry.y_width)
    phases = math.prod(axis.phases for axis in axes)
    guarded = pack > 1 or bool(fold and any(axis.taps % axis.phases for axis in axes))
    shape = Shape(
        geometry.groups // pack, pack, *widths, transposed, *((1, phases) if fold else (phases, 1)), guarded
    )
    # Along an axis `tap_step` phases share the taps as evenly as they can, and the others get none.
    depths = [pack * shape.source_width]
    for axis in axes:
        firsts = range(1 if fold else min(axis.tap_step, axis.taps))
        depths = [depth * len(range(first, axis.taps, axis.tap_step)) for depth in depths for first in firsts]
    sizes = problem.shape(problem.roles[2])[2:]
    phase_size = [ceil_div(size + axis.crop, axis.phases) for size, axis in zip(sizes, axes, strict=True)]
    columns = pack * shape.result_width * shape.folded_phases
    return _Gemm(tuple(axes), shape, phase_size, geometry.batch * math.prod(phase_size), columns, depths)


def _depth_axis(problem: Problem) -> int:
    """The weight's axis that the GEMM sums over."""
    return 0 if problem.kind == "dgrad" else 1


def _tile(problem: Problem, gemm: _Gemm, config: Config, device: Device) -> Tile:
    source, _, result = problem.roles
    last, vector = gemm.axes[-1], VECTOR_BYTES // problem.dtype.itemsize
    source_run = result_run = 0
    phase_run = interleave = 1
    if not is_adjacent(problem, source, 1):
        # Only where each pixel reads its own cell do the rows of a tile lie side by side.
        is_pointwise = (
            all(
                (axis.cell_step, axis.padding) == (1, 0) and axis.taps <= axis.tap_step == axis.phases
                for axis in gemm.axes
            )
            and tuple(gemm.phase_size) == problem.shape(source)[2:]
        )
        source_run = tiles.pixel_run(problem, source) if is_pointwise and gemm.shape.grid_phases == 1 else 1
    if not is_adjacent(problem, result, 1):
        if gemm.shape.folded_phases > 1 and config["block_n"] % last.phases == 0:
            interleave = last.phases
        if gemm.shape.folded_phases > 1 and gemm.shape.pack == 1:
            phase_run = problem.w.row_alignment(problem.shape("w"), math.gcd(last.phases, vector))
        if all(axis.phases == 1 for axis in gemm.axes):
            result_run = tiles.pixel_run(problem, result)
        else:
            most = (
                math.gcd(vector, last.crop, gemm.phase_size[-1] * last.phases)
                if interleave == last.phases
                else 1
            )
            result_run = problem.layout(result).row_alignment(problem.shape(result), most)
    blocks = (config["block_m"], config["block_n"], config["block_k"])
    return Tile(*blocks, tiles.precision(problem, device), source_run, result_run, phase_run, interleave)


def _forms(problem: Problem) -> list[Config]:
    """The ways to pose the GEMM. `convert` copies the source to channels-last, and `repack` the weight."""
    geometry, shape = problem.geometry, _gemm(problem, 0, 1).shape
    can_fold = 1 < shape.grid_phases <= _MOST_FOLDED_PHASES and set(geometry.dilation) == {1}
    can_pack = shape.source_width > 1 and problem.dtype.itemsize == 2
    packs = [
        pack
        for pack in (2, 4, 8)
        if can_pack and geometry.groups % pack == 0 and pack * shape.result_width <= 32
    ]
    return list(
        combinations(
            convert=(0,) if is_adjacent(problem, problem.roles[0], 1) or shape.source_width == 1 else (0, 1),
            repack=(0,)
            if is_adjacent(problem, "w", _depth_axis(problem)) or shape.source_width == 1
            else (0, 1),
            fold=(0, 1) if can_fold else (0,),
            pack=(1, *packs),
        )
    )


def _tiles(problem: Problem, device: Device, form: Config) -> list[Config]:
    gemm = _gemm(problem, form["fold"], form["pack"])
    return [
        {**tile, **form} for tile in tiles.tile_space(problem, device, None, gemm.columns, max(gemm.depths))
    ]


def _space(problem: Problem, device: Device) -> list[Config]:
    return [config for form in _forms(problem) for config in _tiles(problem, device, form)]


def _default(problem: Problem, device: Device) -> Config:
    return min((_best_tile(problem, device, form) for form in _forms(problem)), key=lambda pair: pair[0])[1]


def _best_tile(given: Problem, device: Device, form: Config) -> tuple[float, Config]:
    source, _, result = given.roles
    problem = with_adjacent(given, source, 1) if form["convert"] else given
    problem = with_adjacent(problem, "w", _depth_axis(problem)) if form["repack"] else problem
    gemm = _gemm(problem, form["fold"], form["pack"])
    shape, depth_axis = gemm.shape, _depth_axis(problem)

    @functools.cache
    def runs(block_n: int) -> tuple[int, int, int]:
        tile = _tile(problem, gemm, {"block_m": 0, "block_n": block_n, "block_k": 0}, device)
        phases_inside = shape.folded_phases > 1 and tile.result_run > 0
        weight_run = max(
            tiles.channel_run(problem, "w", shape.source_width, depth_axis),
            tile.phase_run
            if phases_inside
            else tiles.channel_run(problem, "w", shape.result_width, 1 - depth_axis),
        )
        return (
            tile.source_run or tiles.channel_run(problem, source, shape.pack * shape.source_width),
            weight_run,
            tile.result_run or tiles.channel_run(problem, result, shape.pack * shape.result_width),
        )

    def clocks(config: Config) -> float:
        work = tiles.Work(gemm.programs(config), gemm.mean_steps(config), *runs(config["block_n"]))
        # A guard's second loop leaves few registers. So does an epilogue, or a store along the pixels.
        is_plain = not (problem.bias or problem.activation) and (
            is_adjacent(problem, result, 1) or shape.folded_phases > 1
        )
        return tiles.clocks(problem, device, config, work, 60 if shape.guarded else 200 if is_plain else 140)

    best = min(tiles.default_stages(_tiles(given, device, form)), key=clocks)
    return clocks(best) + tiles.copy_clocks(given, problem, device), best


def _launches(problem: Problem, config: Config, device: Device) -> list[Launch]:
    source, _, result = problem.roles
    operands = Operands(problem)
    if config["convert"]:
        operands.make_adjacent(source, 1)
    if config["repack"]:
        operands.make_adjacent("w", _depth_axis(problem))
    problem = operands.problem
    indexer, gemm = Indexer(problem), _gemm(problem, config["fold"], config["pack"])
    tile = _tile(problem, gemm, config, device)
    launch = Launch(
        gemm_gather,
        gemm.programs(config),
        (operands.buffer(source), operands.buffer("w"), epilogue_of(problem), operands.buffer(result)),
        (
            *(indexer.view(role) for role in problem.roles),
            indexer.number(gemm.pixels, max(tile.source_run, 1)),
            indexer.divisors(gemm.phase_size),
            gemm.axes,
            gemm.shape,
            tile,
            indexer.wide,
        ),
        config["warps"],
        config["stages"],
        trips=gemm.mean_steps(config),
        dot_multiply_adds=tile.m * tile.n * tile.k,
        guarded=gemm.shape.guarded,
    )
    return [*operands.copies, launch]


FAMILY = Family(
    "gemm_gather",
    1,
    lambda problem: problem.kind != "wgrad",
    _space,
    _default,
    _launches,
    layout_keys=("convert", "repack"),
)
