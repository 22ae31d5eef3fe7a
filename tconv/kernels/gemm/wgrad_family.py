"""The plans of `gemm_wgrad`: which operands to copy first, and how far to split the sum."""

import math

from tconv.device import Device
from tconv.kernels.family import Config, Family, combinations
from tconv.kernels.gemm import tiles
from tconv.kernels.gemm.row_sums import SUM_COLUMNS, needs_second_load
from tconv.kernels.gemm.wgrad import Shape, gemm_wgrad
from tconv.kernels.indexing import Indexer, View
from tconv.kernels.launch import Launch, ceil_div
from tconv.kernels.reduce import partial_sums, reduction, split_steps
from tconv.kernels.relayout import Operands, is_adjacent, with_adjacent
from tconv.layout import dense_strides
from tconv.problem import Problem, Role

_CONVERTED: tuple[Role, ...] = ("x", "y")


def _shape(problem: Problem, pack: int) -> Shape:
    geometry = problem.geometry
    axes = zip(geometry.padding, geometry.covered, geometry.x_size, strict=True)
    checked = tuple(before > 0 or covered > size for before, covered, size in axes)
    is_pointwise = (
        geometry.taps == 1 and geometry.x_size == geometry.y_size == geometry.covered and not any(checked)
    )
    x_run = 0 if is_adjacent(problem, "x", 1) else tiles.pixel_run(problem, "x") if is_pointwise else 1
    y_run = 0 if is_adjacent(problem, "y", 1) else tiles.pixel_run(problem, "y")
    y_is_flat = geometry.y_size[-1] > 1 and problem.y.is_dense(geometry.y_shape, channels_last=True)
    widths = (geometry.groups // pack, pack, geometry.x_width, geometry.y_width, geometry.taps)
    return Shape(
        *widths, geometry.stride, geometry.dilation, geometry.padding, checked, x_run, y_run, y_is_flat
    )


def _split(problem: Problem, config: Config, device: Device) -> tuple[int, int, int, int]:
    """The tiles of the gradient, the steps of its sum, the splits, and the steps in each."""
    geometry, pack = problem.geometry, config["pack"]
    rows, columns = pack * geometry.y_width, pack * geometry.x_width * geometry.taps
    count = geometry.groups // pack * ceil_div(rows, config["block_m"]) * ceil_div(columns, config["block_n"])
    steps = ceil_div(geometry.batch * math.prod(geometry.y_size), config["block_k"])
    copied = sum(math.prod(problem.shape(role)) * config[f"convert_{role}"] for role in _CONVERTED)
    per_sm, copied_bytes = config["programs_per_sm"], copied * problem.dtype.itemsize
    return count, steps, *split_steps(problem, device, steps, count, per_sm, copied_bytes)


def _forms(problem: Problem) -> list[Config]:
    """The ways to pose the GEMM. `convert_x` and `convert_y` copy that operand to channels-last."""
    geometry = problem.geometry
    widths = {"x": geometry.x_width, "y": geometry.y_width}
    copies = {
        f"convert_{role}": (0,) if is_adjacent(problem, role, 1) or widths[role] == 1 else (0, 1)
        for role in _CONVERTED
    }
    packs = [pack for pack in (2, 4, 8) if geometry.groups % pack == 0 and pack * geometry.y_width <= 16]
    forms = combinations(**copies, pack=(1, *packs) if geometry.x_width > 1 else (1,))
    # Copies of both operands fill the workspace, and a bias gradient needs room for a split.
    return [form for form in forms if not (problem.bias and form["convert_x"] and form["convert_y"])]


def _tiles(problem: Problem, device: Device, form: Config) -> list[Config]:
    geometry, pack = problem.geometry, form["pack"]
    space = tiles.tile_space(
        problem, device, pack * geometry.y_width, pack * geometry.x_width * geometry.taps, None
    )
    return [{**tile, "programs_per_sm": count, **form} for tile in space for count in (1, 2, 4)]


def _space(problem: Problem, device: Device) -> list[Config]:
    return [config for form in _forms(problem) for config in _tiles(problem, device, form)]


def _default(problem: Problem, device: Device) -> Config:
    return min((_best_tile(problem, device, form) for form in _forms(problem)), key=lambda pair: pair[0])[1]


def _best_tile(given: Problem, device: Device, form: Config) -> tuple[float, Config]:
    problem = given
    for role in _CONVERTED:
        problem = with_adjacent(problem, role, 1) if form[f"convert_{role}"] else problem
    shape = _shape(problem, form["pack"])
    y_run = shape.y_run or tiles.channel_run(problem, "y", shape.pack * shape.y_width)
    x_run = shape.x_run or tiles.channel_run(problem, "x", shape.pack * shape.x_width)

    def clocks(config: Config) -> float:
        count, steps, splits, _ = _split(problem, config, device)
        # Fewer than 8 warps on an SM cannot hide their latency, unless a large tile keeps them busy.
        is_starved = (
            config["programs_per_sm"] * config["warps"] < 8
            and config["block_m"] * config["block_n"] < 128 * 128
        )
        slab_bytes = (
            0 if splits == 1 else partial_sums(problem, splits).elements * problem.accumulator.itemsize
        )
        result_run = 4 if splits > 1 else tiles.channel_run(problem, "w", shape.x_width)
        # Along the channels, each access of a thread is another pixel, whose cell it must work out.
        divided = (not shape.x_run) * config["block_n"] / x_run
        divided += (not (shape.y_run or shape.y_is_flat)) * config["block_m"] / y_run
        indexing = 9 * problem.geometry.rank * divided * config["block_k"]
        work = tiles.Work(count * splits, steps / splits, y_run, x_run, result_run, slab_bytes, indexing)
        reducing = tiles.pass_clocks(device, slab_bytes) if splits > 1 else 0
        return tiles.clocks(problem, device, config, work) * (1.3 if is_starved else 1) + reducing

    best = min(tiles.default_stages(_tiles(given, device, form)), key=clocks)
    return clocks(best) + tiles.copy_clocks(given, problem, device), best


def _launches(problem: Problem, config: Config, device: Device) -> list[Launch]:
    operands = Operands(problem)
    for role in _CONVERTED:
        if config[f"convert_{role}"]:
            operands.make_adjacent(role, 1)
    problem = operands.problem
    geometry, indexer, shape = problem.geometry, Indexer(problem), _shape(problem, config["pack"])
    blocks = (config["block_m"], config["block_n"], config["block_k"])
    count, steps, splits, steps_each = _split(problem, config, device)
    if splits == 1 and not problem.bias:
        slabs, slab_view, second_stage = operands.buffer("w"), indexer.view("w"), []
    else:
        outer, _, *spatial = dense_strides(geometry.w_shape, channels_last=True)
        slabs, slab_view = partial_sums(problem, splits), View(geometry.kernel, outer, 1, tuple(spatial))
        axes = [
            (geometry.w_shape[axis], problem.w.strides[axis]) for axis in (0, *range(2, 2 + geometry.rank), 1)
        ]
        second_stage = [reduction(problem, splits, axes)]
    launch = Launch(
        gemm_wgrad,
        count * splits,
        (operands.buffer("x"), operands.buffer("y"), slabs),
        (
            indexer.view("x"),
            indexer.view("y"),
            slab_view,
            indexer.number(geometry.batch * math.prod(geometry.y_size), max(shape.x_run, shape.y_run, 1)),
            indexer.number(steps_each * config["block_k"], config["block_k"]),
            indexer.divisors(geometry.y_size),
            shape,
            *blocks,
            tiles.precision(problem, device),
            int(problem.bias),
            needs_second_load(problem, device, config["block_m"]),
            indexer.wide,
        ),
        config["warps"],
        config["stages"],
        trips=steps / splits,
        dot_multiply_adds=blocks[0] * (blocks[1] + SUM_COLUMNS.value * problem.bias) * blocks[2],
    )
    return [*operands.copies, launch, *second_stage]


FAMILY = Family(
    "gemm_wgrad",
    1,
    lambda problem: problem.kind == "wgrad",
    _space,
    _default,
    _launches,
    layout_keys=("convert_x", "convert_y"),
)
