"""The plans of `gemm_gather`: which operands to copy first, and what to fold into its columns.

Beside its tile and its copies, a config chooses:

- `unfold`: at an even stride, the taps go innermost on the summed axis, so that contiguous rows load as
  vectors with no copy.
- `fold`: dgrad's phases go in the GEMM's columns and not in separate programs, so that they share one load
  of the source.
- `pack`: the number of groups that share one dot.
"""

import math
from typing import NamedTuple

from tconv.hardware.device import DeviceInfo
from tconv.launch.family import Config, Family, combinations
from tconv.launch.launch import Launch
from tconv.launch.layout import VECTOR_BYTES
from tconv.launch.sizes import ceil_div
from tconv.launch.traffic import Access
from tconv.ops.conv.kernels.common.arguments import DATA_PASSES, tensors_of, views_of
from tconv.ops.conv.kernels.common.indexing import Indexer
from tconv.ops.conv.kernels.common.relayout import copies_between, is_adjacent, with_adjacent
from tconv.ops.conv.kernels.gemm import tiles
from tconv.ops.conv.kernels.gemm.gather import GatherAxis, GatherShape, GatherTile, gemm_gather
from tconv.ops.conv.kernels.gemm.unfolding import Unfolding, access_of, can_unfold, unfolding_of
from tconv.ops.conv.problem import ConvProblem

_LONG_SUM = 64
_MOST_FOLDED_PHASES = 1024
_MOST_STORE_WASTE = 6.5


class _Gemm(NamedTuple):
    """A problem as a GEMM, whatever the tile."""

    axes: tuple[GatherAxis, ...]
    shape: GatherShape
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


def _gemm(problem: ConvProblem, form: Config) -> _Gemm:
    fold, pack = form["fold"], form["pack"]
    unfolding = unfolding_of(problem) if form.get("unfold") else Unfolding()
    geometry, transposed = problem.geometry, problem.kind == "dgrad"
    axes = []
    for taps, stride, dilation, padding in zip(
        geometry.kernel, geometry.stride, geometry.dilation, geometry.padding, strict=True
    ):
        if transposed:
            common = math.gcd(stride, dilation)
            inverse, crop = pow(dilation // common, -1, stride // common), padding % stride if fold else 0
            axes.append(
                GatherAxis(
                    stride, 1, -dilation // common, stride // common, taps, padding, dilation, inverse, crop
                )
            )
        else:
            axes.append(GatherAxis(1, stride, dilation, 1, taps, padding, dilation, 0, 0))
    widths = (geometry.y_width, geometry.x_width) if transposed else (geometry.x_width, geometry.y_width)
    phases = math.prod(axis.phases for axis in axes)
    guarded = pack > 1 or bool(fold and any(axis.taps % axis.phases for axis in axes))
    guarded = guarded or unfolding.row > geometry.kernel[-1]
    shape = GatherShape(
        geometry.groups // pack,
        pack,
        *widths,
        transposed,
        *((1, phases) if fold else (phases, 1)),
        guarded,
        unfolding,
    )
    # Along an axis `tap_step` phases share the taps as evenly as they can, and the others get none.
    depths = [pack * shape.source_width]
    for axis in axes:
        firsts = range(1 if fold else min(axis.tap_step, axis.taps))
        depths = [depth * len(range(first, axis.taps, axis.tap_step)) for depth in depths for first in firsts]
    depths = [shape.source_width * unfolding.cells] if unfolding.run else depths
    sizes = problem.shape(problem.roles[2])[2:]
    phase_size = [ceil_div(size + axis.crop, axis.phases) for size, axis in zip(sizes, axes, strict=True)]
    columns = pack * shape.result_width * shape.folded_phases
    return _Gemm(tuple(axes), shape, phase_size, geometry.batch * math.prod(phase_size), columns, depths)


def _depth_axis(problem: ConvProblem) -> int:
    """The weight's axis that the GEMM sums over."""
    return 0 if problem.kind == "dgrad" else 1


def _lies_along_depth(problem: ConvProblem, shape: GatherShape) -> bool:
    """Whether a weight gives no vectors, and its cells lie closest together along the GEMM's sum."""
    axis, strides = _depth_axis(problem), problem.w.strides
    return (
        strides[axis] < strides[1 - axis] and tiles.channel_run(problem, "w", shape.source_width, axis) == 1
    )


def _tile(problem: ConvProblem, gemm: _Gemm, config: Config, info: DeviceInfo) -> GatherTile:
    source, _, result = problem.roles
    last, vector, shape = gemm.axes[-1], VECTOR_BYTES // problem.dtype.itemsize, problem.shape("w")
    source_run = source_axis = result_run = weight_run = weight_axis = 0
    interleave, unfolding = 1, gemm.shape.unfolding
    if unfolding.run:
        weight_run = problem.w.run_along(
            shape, range(1, len(shape)), vector if unfolding.row == last.taps else 1
        )
    elif _lies_along_depth(problem, gemm.shape):
        weight_run = 1
    depth = gemm.shape.pack * gemm.shape.source_width
    if (
        not unfolding.run
        and problem.is_pixel_major(source)
        and tiles.channel_run(problem, source, depth) == 1
    ):
        source_run = source_axis = 1  # With no vectors, Triton would turn its threads along the pixels.
    if not (unfolding.run or problem.is_pixel_major(source)):
        # Only where each pixel reads its own cell do the rows of a tile lie side by side.
        is_pointwise = (
            all(
                (axis.cell_step, axis.padding) == (1, 0) and axis.taps <= axis.tap_step == axis.phases
                for axis in gemm.axes
            )
            and tuple(gemm.phase_size) == problem.shape(source)[2:]
        )
        source_run = tiles.pixel_run(problem, source) if is_pointwise and gemm.shape.grid_phases == 1 else 1
    if not problem.is_pixel_major(result):
        if gemm.shape.folded_phases > 1 and config["block_n"] % last.phases == 0:
            interleave = last.phases
        if gemm.shape.folded_phases > 1 and gemm.shape.pack == 1:
            phase_run = problem.w.row_alignment(shape, math.gcd(last.phases, vector))
            weight_run, weight_axis = (phase_run, 1) if phase_run > 1 else (weight_run, 0)
        if all(axis.phases == 1 for axis in gemm.axes):
            result_run = tiles.pixel_run(problem, result)
            # Beside a long gather, stores of 4 bytes save no instructions, and would be one more binary.
            is_long = source_run <= 1 and max(gemm.depths) >= _LONG_SUM
            result_run = 1 if is_long and result_run * problem.dtype.itemsize <= 4 else result_run
        else:
            most = (
                math.gcd(vector, last.crop, gemm.phase_size[-1] * last.phases)
                if interleave == last.phases
                else 1
            )
            result_run = problem.layout(result).row_alignment(problem.shape(result), most)
    blocks = (config["block_m"], config["block_n"], config["block_k"])
    return GatherTile(
        *blocks,
        tiles.precision(problem, info),
        source_run,
        source_axis,
        result_run,
        weight_run,
        weight_axis,
        interleave,
    )


def _forms(problem: ConvProblem) -> list[Config]:
    """The ways to pose the GEMM. `convert` copies the source to channels-last, and `repack` the weight."""
    geometry, shape = problem.geometry, _gemm(problem, {"fold": 0, "pack": 1}).shape
    can_fold = 1 < shape.grid_phases <= _MOST_FOLDED_PHASES and set(geometry.dilation) == {1}
    can_pack = shape.source_width > 1 and problem.dtype.itemsize == 2
    packs = [
        pack
        for pack in (2, 4, 8)
        if can_pack and geometry.groups % pack == 0 and pack * shape.result_width <= 32
    ]
    forms = list(
        combinations(
            convert=(0,) if is_adjacent(problem, problem.roles[0], 1) or shape.source_width == 1 else (0, 1),
            repack=(0,)
            if is_adjacent(problem, "w", _depth_axis(problem)) or shape.source_width == 1
            else (0, 1),
            fold=(0, 1) if can_fold else (0,),
            pack=(1, *packs),
        )
    )
    return forms + [forms[0] | {"unfold": 1}] * can_unfold(problem)


def _tiles(problem: ConvProblem, info: DeviceInfo, form: Config) -> list[Config]:
    gemm = _gemm(problem, {"fold": form["fold"], "pack": form["pack"]})  # An alignment must not change these.
    return [
        {**tile, **form} for tile in tiles.tile_space(problem, info, None, gemm.columns, max(gemm.depths))
    ]


def _space(problem: ConvProblem, info: DeviceInfo) -> list[Config]:
    return [config for form in _forms(problem) for config in _tiles(problem, info, form)]


def _default(problem: ConvProblem, info: DeviceInfo) -> Config:
    return min((_best_tile(problem, info, form) for form in _forms(problem)), key=lambda pair: pair[0])[1]


def _after_copies(problem: ConvProblem, form: Config) -> ConvProblem:
    problem = with_adjacent(problem, problem.roles[0], 1) if form["convert"] else problem
    return with_adjacent(problem, "w", _depth_axis(problem)) if form["repack"] else problem


def _best_tile(given: ConvProblem, info: DeviceInfo, form: Config) -> tuple[float, Config]:
    problem = _after_copies(given, form)
    gemm = _gemm(problem, form)

    def clocks(config: Config) -> float:
        cost = _cost_of(problem, gemm, _tile(problem, gemm, config, info), config)
        if cost.left.run < cost.result.run and config["block_k"] == config["block_n"]:
            return (
                tiles.UNUSABLE
            )  # Triton would give the source's tile the result's layout, and scatter its loads.
        if config["block_m"] > 128 and not _suits_tall_tiles(problem, cost):
            return tiles.UNUSABLE
        clocks = tiles.clocks(problem, info, config, cost, _registers(problem, gemm.shape, cost.result))
        # L2 has to merge each part of a sector that is stored with the rest of it.
        return clocks * (
            2 if cost.result.store().l2_bytes > _MOST_STORE_WASTE * problem.dtype.itemsize else 1
        )

    best = min(tiles.default_stages(_tiles(given, info, form)), key=clocks)
    return clocks(best) + tiles.copy_clocks(problem, info), best


def _suits_tall_tiles(problem: ConvProblem, cost: tiles.Cost) -> bool:
    """Otherwise a thread holds an address for each of too many pixels, or its operand too, and spills."""
    accesses = zip(problem.roles[::2], (cost.left, cost.result), strict=True)
    runs = [access.run for role, access in accesses if problem.is_pixel_major(role)]
    return problem.dtype.itemsize == 2 and all(2 * run == VECTOR_BYTES for run in runs)


def _registers(problem: ConvProblem, shape: GatherShape, result: Access) -> int:
    """Those left for a tile's sums and accesses, beside a guard's second loop or an epilogue."""
    if shape.guarded:
        return 60
    # Along the channels, a thread has a bias for each of its columns, and without vectors an address too.
    is_short = result.run * result.itemsize < VECTOR_BYTES
    if problem.is_pixel_major(problem.roles[2]) and (problem.bias or is_short):
        return 140 if result.run > 1 else 100
    # With four bytes a cell there is no room for a folded result's addresses, or for phases of unequal taps.
    taps_and_strides = zip(problem.geometry.kernel, problem.geometry.stride, strict=True)
    is_uneven = shape.grid_phases > 1 and any(taps % stride for taps, stride in taps_and_strides)
    is_crowded = result.itemsize > 2 and (shape.folded_phases > 1 or is_uneven)
    return 140 if problem.activation or is_crowded else 200


def _cost_of(problem: ConvProblem, gemm: _Gemm, tile: GatherTile, config: Config) -> tiles.Cost:
    source, weight, result = (
        access(problem, gemm, tile) for access in (_source_access, _weight_access, _result_access)
    )
    # A third axis nearly doubles what an access costs in masks and offsets.
    indexing = 8 * tile.m * tile.k / source.run * (problem.geometry.rank == 3)
    return tiles.Cost(gemm.programs(config), gemm.mean_steps(config), source, weight, result, 0, indexing)


def _source_access(problem: ConvProblem, gemm: _Gemm, tile: GatherTile) -> Access:
    if gemm.shape.unfolding.run:
        return access_of(problem, gemm.shape.unfolding)
    last, depth = gemm.axes[-1], gemm.shape.pack * gemm.shape.source_width
    reuse = max(last.taps / last.tap_step, 1) / last.cell_step
    if problem.is_pixel_major(problem.roles[0]):
        run = tiles.channel_run(problem, problem.roles[0], depth)
        return Access(problem.dtype.itemsize, run, min(tile.k, depth), reuse=max(reuse, 1))
    # At a stride of 1, one row of pixels goes on where the last has ended.
    row = tile.m if last.cell_step == 1 else min(tile.m, gemm.phase_size[-1])
    return Access(problem.dtype.itemsize, tile.source_run, row, last.cell_step, reuse)


def _weight_access(problem: ConvProblem, gemm: _Gemm, tile: GatherTile) -> Access:
    shape, itemsize, depth_axis = gemm.shape, problem.dtype.itemsize, _depth_axis(problem)
    depth, columns = min(tile.k, shape.source_width), min(tile.n, shape.result_width)
    if shape.unfolding.run:
        return Access(itemsize, tile.weight_run, tile.k)
    if is_adjacent(problem, "w", depth_axis):
        return Access(itemsize, tiles.channel_run(problem, "w", shape.source_width, depth_axis), depth)
    if tile.weight_run and tile.weight_axis == 0:
        return Access(itemsize, 1, depth, problem.w.strides[depth_axis])
    pitch = max(problem.w.strides[1 - depth_axis], 1)
    if shape.folded_phases > 1 and tile.result_run > 0:
        # The phases lie innermost, and are adjacent taps unless the channels are.
        pitch = max(pitch // shape.folded_phases, 1) if problem.w.strides[-1] == 1 else problem.w.strides[-1]
        return Access(itemsize, tile.weight_run or 1, tile.n, pitch)
    run = tiles.channel_run(problem, "w", shape.result_width, 1 - depth_axis)
    return Access(itemsize, run, columns, pitch, 1 / min(shape.grid_phases, pitch, 16))


def _result_access(problem: ConvProblem, gemm: _Gemm, tile: GatherTile) -> Access:
    channels, last = gemm.shape.pack * gemm.shape.result_width, gemm.axes[-1]
    if tile.result_run == 0:
        run = tiles.channel_run(problem, problem.roles[2], channels)
        return Access(problem.dtype.itemsize, run, min(tile.n, channels))
    is_plain = gemm.shape.grid_phases == gemm.shape.folded_phases == 1
    row = min(tile.m, math.prod(gemm.phase_size) if is_plain else gemm.phase_size[-1])
    return Access(
        problem.dtype.itemsize, tile.result_run, row * tile.interleave, last.phases // tile.interleave
    )


def _launches(given: ConvProblem, config: Config, info: DeviceInfo) -> list[Launch]:
    problem = _after_copies(given, config)
    indexer, gemm = Indexer(problem), _gemm(problem, config)
    tile = _tile(problem, gemm, config, info)
    # The compiler stores vectors only if it knows that no run straddles the last pixel.
    has_one_phase = gemm.shape.grid_phases == gemm.shape.folded_phases == 1
    pixels_run = max(tile.source_run, tile.result_run if has_one_phase else 1, 1)
    launch = Launch(
        gemm_gather,
        gemm.programs(config),
        dict(
            **tensors_of(problem),
            **views_of(indexer),
            pixels=indexer.number(gemm.pixels, pixels_run),
            phase_size=indexer.divisors(gemm.phase_size),
            axes=gemm.axes,
            shape=gemm.shape,
            tile=tile,
            WIDE=indexer.wide,
        ),
        config["warps"],
        config["stages"],
        trips=gemm.mean_steps(config),
        dot_multiply_adds=tile.m * tile.n * tile.k,
        guarded=gemm.shape.guarded,
        traffic=lambda: _cost_of(problem, gemm, tile, config).traffic(config),
    )
    return [*copies_between(given, problem), launch]


FAMILY = Family(
    "gemm_gather",
    1,
    DATA_PASSES,
    lambda problem: True,
    _space,
    _default,
    _launches,
)
