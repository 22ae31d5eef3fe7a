"""The plans of `gemm_wgrad`: which operands to copy first, and how far to split the sum."""

import math

from tconv.hardware.device import DeviceInfo
from tconv.launch.family import Config, Family, combinations
from tconv.launch.launch import Launch
from tconv.launch.layout import VECTOR_BYTES, dense_strides
from tconv.launch.sizes import ceil_div
from tconv.launch.tensors import TensorSpec
from tconv.launch.traffic import Access
from tconv.ops.conv.kernels.common.arguments import WEIGHT_PASS, tensors_of, views_of
from tconv.ops.conv.kernels.common.indexing import Indexer, View
from tconv.ops.conv.kernels.common.reduce import partial_sums, reduction, split_steps
from tconv.ops.conv.kernels.common.relayout import copies_between, is_adjacent, with_adjacent
from tconv.ops.conv.kernels.common.row_sums import SUM_COLUMNS
from tconv.ops.conv.kernels.gemm import tiles, turning
from tconv.ops.conv.kernels.gemm.unfolding import Unfolding, access_of, can_unfold, unfolding_of
from tconv.ops.conv.kernels.gemm.wgrad import WgradShape, gemm_wgrad
from tconv.ops.conv.problem import ConvProblem, Role

_CONVERTED: tuple[Role, ...] = ("x", "y")


def _shape(problem: ConvProblem, form: Config) -> WgradShape:
    geometry, pack = problem.geometry, form["pack"]
    axes = zip(geometry.padding, geometry.covered, geometry.x_size, strict=True)
    checked = tuple(before > 0 or covered > size for before, covered, size in axes)
    is_pointwise = (
        geometry.taps == 1 and geometry.x_size == geometry.y_size == geometry.covered and not any(checked)
    )
    x_run = 0 if problem.is_pixel_major("x") else tiles.pixel_run(problem, "x") if is_pointwise else 1
    y_run = 0 if problem.is_pixel_major("y") else tiles.pixel_run(problem, "y")
    y_is_flat = geometry.y_size[-1] > 1 and problem.y.is_dense(geometry.y_shape, channels_last=True)
    unfolding = unfolding_of(problem) if form.get("unfold") else Unfolding()
    widths = (geometry.groups // pack, pack, geometry.x_width, geometry.y_width, geometry.taps)
    return WgradShape(
        *widths,
        geometry.stride,
        geometry.dilation,
        geometry.padding,
        checked,
        0 if unfolding.run else x_run,
        y_run,
        unfolding,
        y_is_flat,
        x_run == 0 and tiles.channel_run(problem, "x", pack * geometry.x_width) == 1,
    )


def _split(problem: ConvProblem, config: Config, info: DeviceInfo) -> tuple[int, int, int, int]:
    """The tiles of the gradient, the steps of its sum, the splits, and the steps in each."""
    geometry, pack = problem.geometry, config["pack"]
    cells = unfolding_of(problem).cells if config.get("unfold") else geometry.taps
    rows, columns = pack * geometry.y_width, pack * geometry.x_width * cells
    count = geometry.groups // pack * ceil_div(rows, config["block_m"]) * ceil_div(columns, config["block_n"])
    steps = ceil_div(geometry.batch * math.prod(geometry.y_size), config["block_k"])
    return count, steps, *split_steps(problem, info, steps, count, config["programs_per_sm"])


def _forms(problem: ConvProblem) -> list[Config]:
    """The ways to pose the GEMM. `convert_x` and `convert_y` copy that operand to channels-last."""
    geometry = problem.geometry
    widths = {"x": geometry.x_width, "y": geometry.y_width}
    copies = {
        f"convert_{role}": (0,) if is_adjacent(problem, role, 1) or widths[role] == 1 else (0, 1)
        for role in _CONVERTED
    }
    packs = [pack for pack in (2, 4, 8) if geometry.groups % pack == 0 and pack * geometry.y_width <= 16]
    forms = list(combinations(**copies, pack=(1, *packs) if geometry.x_width > 1 else (1,)))
    if can_unfold(problem):
        forms += [form | {"unfold": 1} for form in forms if form["pack"] == 1 and not form["convert_x"]]
    # Copies of both operands fill the workspace, and a bias gradient needs room for a split.
    return [form for form in forms if not (problem.bias and form["convert_x"] and form["convert_y"])]


def _tiles(problem: ConvProblem, info: DeviceInfo, form: Config) -> list[Config]:
    geometry, pack = problem.geometry, form["pack"]
    space = tiles.tile_space(
        problem, info, pack * geometry.y_width, pack * geometry.x_width * geometry.taps, None
    )
    return [{**tile, "programs_per_sm": count, **form} for tile in space for count in (1, 2, 4)]


def _space(problem: ConvProblem, info: DeviceInfo) -> list[Config]:
    return [config for form in _forms(problem) for config in _tiles(problem, info, form)]


def _default(problem: ConvProblem, info: DeviceInfo) -> Config:
    return min((_best_tile(problem, info, form) for form in _forms(problem)), key=lambda pair: pair[0])[1]


def _after_copies(problem: ConvProblem, form: Config) -> ConvProblem:
    for role in _CONVERTED:
        problem = with_adjacent(problem, role, 1) if form[f"convert_{role}"] else problem
    return problem


def _best_tile(given: ConvProblem, info: DeviceInfo, form: Config) -> tuple[float, Config]:
    problem = _after_copies(given, form)
    shape = _shape(problem, form)

    def clocks(config: Config) -> float:
        # Fewer than 8 warps on an SM cannot hide their latency, unless a large tile keeps them busy.
        is_starved = (
            config["programs_per_sm"] * config["warps"] < 8
            and config["block_m"] * config["block_n"] < 128 * 128
        )
        cost = _cost_of(problem, shape, config, info)
        gradient_bytes = math.prod(problem.shape("w")) * problem.dtype.itemsize
        reducing = tiles.pass_clocks(info, cost.extra_bytes + gradient_bytes) if cost.extra_bytes else 0
        # Without vectors, a thread holds the cell of every pixel that it reads.
        registers = 100 if shape.x_is_odd else 200
        return tiles.clocks(problem, info, config, cost, registers) * (1.3 if is_starved else 1) + reducing

    best = min(tiles.default_stages(_tiles(given, info, form)), key=clocks)
    return clocks(best) + tiles.copy_clocks(problem, info), best


def _cost_of(problem: ConvProblem, shape: WgradShape, config: Config, info: DeviceInfo) -> tiles.Cost:
    geometry, itemsize = problem.geometry, problem.dtype.itemsize
    block_m, block_n, block_k = config["block_m"], config["block_n"], config["block_k"]
    x_channels, y_channels, stride = shape.pack * shape.x_width, shape.pack * shape.y_width, shape.stride[-1]
    reuse = min(max(block_n / x_channels, 1), geometry.kernel[-1]) / stride
    if shape.unfolding.run:
        x = access_of(problem, shape.unfolding)
    elif shape.x_run:
        x = Access(
            itemsize,
            shape.x_run,
            block_k if stride == 1 else min(block_k, geometry.y_size[-1]),
            stride,
            reuse,
        )
    else:
        x = Access(
            itemsize,
            tiles.channel_run(problem, "x", x_channels),
            min(block_n, x_channels),
            reuse=max(reuse, 1),
        )
    y = Access(itemsize, shape.y_run, block_k)
    if not shape.y_run:
        y = Access(itemsize, tiles.channel_run(problem, "y", y_channels), min(block_m, y_channels))
    count, steps, splits, _ = _split(problem, config, info)
    slabs = _slabs(problem, shape, splits)
    width = shape.x_width * shape.taps if shape.unfolding.run or slabs else shape.x_width
    stored = (slabs or problem).dtype.itemsize
    pitch = 1 if slabs or shape.unfolding.run else max(problem.w.strides[1], 1)
    result = Access(
        stored, math.gcd(width, VECTOR_BYTES // stored) if pitch == 1 else 1, min(block_n, width), pitch
    )
    # Along the channels, each access of a thread is another pixel, whose cell it must work out.
    divided = (not shape.x_run) * block_n / x.run + (not (shape.y_run or shape.y_is_flat)) * block_m / y.run
    # Accesses of 4 bytes are so many that their masks and addresses no longer stay in registers.
    divided *= 2.2 if shape.unfolding.run * itemsize == 4 else 1
    slab_bytes = slabs.elements * stored if slabs else 0
    return tiles.Cost(
        count * splits, steps / splits, y, x, result, slab_bytes, 9 * geometry.rank * divided * block_k
    )


def _slabs(problem: ConvProblem, shape: WgradShape, splits: int) -> TensorSpec | None:
    """Where the splits write their sums, or None if there is one and it writes the gradient itself."""
    if splits > 1 or problem.bias:
        return partial_sums(problem, splits)
    # Copies of both operands leave no room to turn the gradient in.
    is_staged = _is_turned(problem, shape) and len(problem.copied) < 2
    return partial_sums(problem, 1)._replace(dtype=problem.dtype) if is_staged else None


def _is_turned(problem: ConvProblem, shape: WgradShape) -> bool:
    return not shape.unfolding.run and turning.is_due(problem)


def _launches(given: ConvProblem, config: Config, info: DeviceInfo) -> list[Launch]:
    problem = _after_copies(given, config)
    geometry, indexer, shape = problem.geometry, Indexer(problem), _shape(problem, config)
    block_m, block_n, block_k = config["block_m"], config["block_n"], config["block_k"]
    count, steps, splits, steps_each = _split(problem, config, info)
    if (slabs := _slabs(problem, shape, splits)) is None:
        slabs, slab_view, second_stage = problem.tensor("w"), indexer.view("w"), []
    else:
        outer, channel, *spatial = strides = dense_strides(
            geometry.w_shape, channels_last=not shape.unfolding.run
        )
        slab_view = View(geometry.kernel, outer, channel, tuple(spatial))
        order = sorted(range(len(strides)), key=lambda axis: -strides[axis])
        axes = [(geometry.w_shape[axis], problem.w.strides[axis]) for axis in order]
        second_stage = [
            turning.launch_for(problem, slabs, splits)
            if _is_turned(problem, shape)
            else reduction(problem, splits, axes)
        ]
    launch = Launch(
        gemm_wgrad,
        count * splits,
        dict(
            **tensors_of(problem),
            slabs=slabs,
            **views_of(indexer),
            slab_view=slab_view,
            pixels=indexer.number(
                geometry.batch * math.prod(geometry.y_size), max(shape.x_run, shape.y_run, 1)
            ),
            split_pixels=indexer.number(steps_each * block_k, block_k),
            y_size=indexer.divisors(geometry.y_size),
            shape=shape,
            BLOCK_M=block_m,
            BLOCK_N=block_n,
            BLOCK_K=block_k,
            PRECISION=tiles.precision(problem, info),
            BIAS=int(problem.bias),
            WIDE=indexer.wide,
        ),
        config["warps"],
        config["stages"],
        trips=steps / splits,
        dot_multiply_adds=block_m * (block_n + SUM_COLUMNS.value * problem.bias) * block_k,
        traffic=lambda: _cost_of(problem, shape, config, info).traffic(config),
    )
    return [*copies_between(given, problem), launch, *second_stage]


FAMILY = Family(
    "gemm_wgrad",
    1,
    WEIGHT_PASS,
    lambda problem: True,
    _space,
    _default,
    _launches,
)
