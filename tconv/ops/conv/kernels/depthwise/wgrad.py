"""Depthwise wgrad, and the bias gradient, with the sums in registers.

A thread keeps one sum for each tap of its channels. It walks over tiles of y, loading each with its
window of x once for all the taps. Only at the end do a program's threads add their sums together;
the program writes them as one split, which `reduce_splits` adds in a fixed order. A filter of many taps
is cut into slices, and each gets programs of its own.

     dy  [tile]   [tile]   [tile]   ...        a sum for each tap
           *        *        *           ->         a b c          ->  one split
     x  [window] [window] [window]  ...             d e f

A slice has `slice_taps` taps. Without that key, a filter of over 100 taps is cut into its rows. With many
channels and little work in each, only `walkers` threads share a channel.
"""

import triton
import triton.language as tl

from tconv.hardware.device import DeviceInfo
from tconv.launch.family import WARPS_PER_SM, Config, Family, combinations, optional
from tconv.launch.launch import Launch
from tconv.launch.sizes import ceil_div, next_power_of_2
from tconv.ops.conv.kernels.common.arguments import WEIGHT_PASS, tensors_of
from tconv.ops.conv.kernels.common.indexing import Indexer, View, program_index, unravel, zero_sums
from tconv.ops.conv.kernels.common.reduce import Slab, Totals, destination
from tconv.ops.conv.kernels.depthwise import layouts, tiling
from tconv.ops.conv.kernels.depthwise.threads import ThreadLayout, add_up, place_threads, thread_layout_for
from tconv.ops.conv.kernels.depthwise.tile_costs import cheapest, traffic_of, within
from tconv.ops.conv.kernels.depthwise.tiling import Style
from tconv.ops.conv.kernels.stencil.registers import Threads, add_products, repeated, unpack_runs
from tconv.ops.conv.kernels.stencil.slices import Slices, by_rows, locate_slice, of_at_most
from tconv.ops.conv.kernels.stencil.stencil import Stencil, by_tap, tile_counts
from tconv.ops.conv.kernels.stencil.sweep import Sweep, load_gradients, load_window, plan_sweep
from tconv.ops.conv.problem import ConvProblem

_MOST_UNCUT_TAPS, _SLICE_TAPS = 100, 40
_MOST_REGISTERS = 260
_FEW_WALKERS = (4, 8, 16)


@triton.jit
def depthwise_wgrad(
    x: tl.tensor,
    y: tl.tensor,
    totals: Totals,
    x_view: View,
    y_view: View,
    slab: Slab,
    sweep: Sweep,
    stencil: Stencil,
    slices: Slices,
    threads: Threads,
    thread_layout: ThreadLayout,
    WIDE: tl.constexpr,
) -> None:
    BLOCK: tl.constexpr = thread_layout.across * threads.vector
    BLOCKS: tl.constexpr = (threads.groups + BLOCK - 1) // BLOCK
    BIASES: tl.constexpr = 0 if totals.bias is None else stencil.tile.lanes

    program = program_index(WIDE)
    first_tap, shift = locate_slice(program % slices.number, slices)
    first_group = program // slices.number % BLOCKS * BLOCK
    split = program // slices.number // BLOCKS
    walker, group = place_threads(first_group, threads, thread_layout)
    groups = group + tl.arange(0, threads.vector)[None, :]

    zeros = zero_sums((threads.size, threads.vector), x)
    sums = repeated(zeros, len(stencil.terms))
    bias_sums = repeated(zeros, BIASES)
    begin = split * sweep.split_tiles
    for start in range(
        begin, begin + tl.minimum(sweep.split_tiles, sweep.tiles - begin), thread_layout.walkers
    ):
        sample, tile = unravel(start + walker, sweep.counts)
        live = (start + walker < sweep.tiles) & (group < threads.groups)
        y_runs = load_gradients(y, y_view, stencil.tile, sweep, sample, groups, tile, live)
        x_runs = load_window(x, x_view, stencil, sweep, sample, groups, tile, live, shift)
        gradients = unpack_runs(y_runs, stencil.tile.runs)
        sums = add_products(sums, unpack_runs(x_runs, stencil.window.runs), gradients, stencil.terms)
        bias_sums = _add_cells(bias_sums, gradients)

    our_group = first_group + tl.arange(0, BLOCK)[:, None]
    is_own = our_group < threads.groups
    filters = totals.weight + split * slab.size + our_group * stencil.tile.lanes * slab.view.outer
    for lot in tl.static_range(len(thread_layout.batches)):
        total = add_up(
            sums, thread_layout.batches[lot][0], thread_layout.batches[lot][1], threads, thread_layout
        )
        tap = thread_layout.batches[lot][0] + tl.arange(0, thread_layout.batches[lot][1])[None, :].to(
            program.dtype
        )
        offset, exists = _locate_taps(tap, first_tap, slab.view, slices, thread_layout.x_width)
        tl.store(filters + offset, total.to(filters.dtype.element_ty), is_own & exists)
    for lane in tl.static_range(BIASES):
        total = add_up(bias_sums, lane, 1, threads, thread_layout).to(filters.dtype.element_ty)
        biases = totals.bias + split * slab.size + slab.bias_offset + our_group * BIASES + lane
        tl.store(biases, total, is_own & (program % slices.number == 0))


@triton.jit
def _locate_taps(
    tap: tl.tensor, first_tap: tl.tuple, view: View, slices: Slices, X_WIDTH: tl.constexpr
) -> tl.tuple:
    """Where a slice's taps lie in a group's filters, and which of them exist."""
    offset, exists = tap * 0, tap >= 0
    for a in tl.static_range(len(first_tap) - 1, -1, -1):
        along = first_tap[a] + tap % slices.taps[a]
        tap = tap // slices.taps[a]
        offset += along * view.spatial[a]
        exists &= along < slices.kernel[a]
    return offset + tap // X_WIDTH * view.outer + tap % X_WIDTH * view.channel, exists


@triton.jit
def _add_cells(sums: tl.tuple, cells: tl.tuple) -> tl.tuple:
    """Adds an equal share of the cells, in order, to each sum."""
    added: tl.tuple = ()
    for lane in tl.static_range(len(sums)):
        total = sums[lane]
        for cell in tl.static_range(len(cells) // len(sums)):
            total += cells[lane * (len(cells) // len(sums)) + cell]
        added += (total,)
    return added


def _cut(problem: ConvProblem, form: Config) -> tuple[Slices, ConvProblem, Style]:
    """Without `slice_taps`, a filter of too many taps is cut into its rows."""
    if "slice_taps" in form:
        slices = of_at_most(problem, form["slice_taps"])
    else:
        slices = by_rows(problem, is_cut=tiling.group_taps(problem) > _MOST_UNCUT_TAPS)
    return slices, slices.part(problem), Style(spacing=slices.spacing)


def _forms(problem: ConvProblem) -> list[Config]:
    """The ways to cut the filter that leave a tile, the default's first."""
    plain, sliced = Config(), {"slice_taps": _SLICE_TAPS}
    if _cut(problem, sliced)[0] in (_cut(problem, plain)[0], by_rows(problem, is_cut=False)):
        forms = [plain]
    else:
        forms = [sliced, plain] if tiling.group_taps(problem) > _MOST_UNCUT_TAPS else [plain, sliced]
    return [form for form in forms if any(tiling.tile_space(*_cut(problem, form)[1:]))]


def _fits(problem: ConvProblem) -> bool:
    return tiling.is_depthwise(problem) and bool(_forms(problem))


def _suits(problem: ConvProblem) -> bool:
    return tiling.has_few_lanes(problem) or Config() in _forms(problem)


def _space(problem: ConvProblem, info: DeviceInfo) -> list[Config]:
    space = [
        tile | rest | form
        for form in _forms(problem)
        for tile in tiling.tile_space(*_cut(problem, form)[1:])
        for rest in combinations(warps=(1, 2, 4), warps_per_sm=WARPS_PER_SM)
    ]
    return optional(space, "walkers", () if tiling.has_adjacent_channels(problem) else _FEW_WALKERS)


def _default(problem: ConvProblem, info: DeviceInfo) -> Config:
    slices, part, style = _cut(problem, form := _forms(problem)[0])
    tile = cheapest(
        part,
        style,
        within(_MOST_REGISTERS, tiling.tile_space(part, style), lambda tile: _registers(part, tile, style)),
    )
    warps_per_sm = 8 if tiling.group_taps(part) * tile["vector"] > 40 else 16
    # Joining a program's sums costs instructions for each of its threads, and more across warps.
    if tiling.has_adjacent_channels(problem):
        return tile | {"warps": 4, "warps_per_sm": warps_per_sm} | form
    config = tile | {"warps": 1, "warps_per_sm": warps_per_sm} | form
    # Where the channels alone fill the GPU several times, fewer threads share one.
    share = info.sms * warps_per_sm * info.warp_size / (problem.geometry.groups * slices.number)
    walkers = max(next_power_of_2(int(share) + 1) // 2, _FEW_WALKERS[0])
    return config | ({"walkers": walkers} if walkers in _FEW_WALKERS else {})


def _registers(problem: ConvProblem, config: Config, style: Style) -> float:
    """If all of a trip's loads were in flight at once. The compiler holds some back."""
    vector, (window, tile, _) = config["vector"], tiling.stencil_for(problem, config, style)
    sums = tiling.group_taps(problem) * vector * problem.accumulator.itemsize / 4
    return sums + sum(tiling.loaded_registers(problem, block, vector) for block in (window, tile))


def _launches(problem: ConvProblem, config: Config, info: DeviceInfo) -> list[Launch]:
    geometry, indexer, (slices, part, style) = problem.geometry, Indexer(problem), _cut(problem, config)
    stencil, taps = tiling.stencil_for(part, config, style), tiling.group_taps(part)
    threads = tiling.threads_for(problem, config, info.warp_size)
    counts, thread_layout = (
        tile_counts(stencil.tile, geometry.y_size),
        thread_layout_for(problem, config, threads, taps),
    )
    programs = ceil_div(geometry.groups, thread_layout.across * threads.vector) * slices.number
    sweep, splits, trips = plan_sweep(
        problem, indexer, stencil, counts, thread_layout.walkers, programs, config, info
    )
    totals, slab, second_stage = destination(problem, splits)
    launch = Launch(
        depthwise_wgrad,
        programs * splits,
        dict(
            **tensors_of(problem),
            totals=totals,
            **tiling.views(problem, indexer, stencil),
            slab=slab,
            sweep=sweep,
            stencil=stencil._replace(terms=by_tap(stencil, taps)),
            slices=slices,
            threads=threads,
            thread_layout=thread_layout,
            WIDE=indexer.wide,
        ),
        config["warps"],
        trips=trips,
        traffic=lambda: traffic_of(part, config, style).times(programs * splits * threads.size * trips),
    )
    return [launch, *second_stage]


FAMILY = layouts.with_better_layouts(
    Family("depthwise_wgrad", 1, WEIGHT_PASS, _fits, _space, _default, _launches, _suits)
)
