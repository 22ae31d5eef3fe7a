"""How the threads of a program share a weight gradient's sums, and add them up at the end."""

from typing import NamedTuple

import triton
import triton.language as tl

from tconv.launch.family import Config
from tconv.launch.sizes import ceil_div, next_power_of_2
from tconv.ops.conv.kernels.stencil.registers import Threads, join_columns
from tconv.ops.conv.problem import ConvProblem

_MOST_JOINED = 16


class ThreadLayout(NamedTuple):
    """A program's threads: `across` take different channels, and `walkers` different tiles of those."""

    across: int
    walkers: int
    x_width: int
    batches: tuple[tuple[int, int], ...]
    """The first and the number of each lot of sums that the threads add up together."""


def thread_layout_for(problem: ConvProblem, config: Config, threads: Threads, sums: int) -> ThreadLayout:
    if threads.channels_first:
        # As many threads as cover 128 adjacent bytes, or fewer (down to 32 bytes) if that idles fewer.
        vectors, vector_bytes = threads.groups // threads.vector, threads.vector * problem.dtype.itemsize
        counts = [min(size // vector_bytes, 32, next_power_of_2(vectors)) for size in (128, 64, 32)]
        across = min(counts, key=lambda count: ceil_div(vectors, count) * count)
    else:
        across = threads.size // config.get("walkers", threads.size)
    batches, first = [], 0
    while first < sums:
        batches.append((first, min(next_power_of_2(sums - first + 1) // 2, _MOST_JOINED)))
        first += batches[-1][1]
    return ThreadLayout(across, threads.size // across, problem.geometry.x_width, tuple(batches))


@triton.jit
def place_threads(first_group: tl.tensor, threads: Threads, thread_layout: ThreadLayout) -> tl.tuple:
    """Each thread's number among the walkers, and its first group."""
    thread = tl.arange(0, threads.size)[:, None].to(first_group.dtype)
    if threads.channels_first:
        return thread // thread_layout.across, first_group + thread % thread_layout.across * threads.vector
    else:
        return thread % thread_layout.walkers, first_group + thread // thread_layout.walkers


@triton.jit
def add_up(
    sums: tl.tuple, FIRST: tl.constexpr, COUNT: tl.constexpr, threads: Threads, thread_layout: ThreadLayout
) -> tl.tensor:
    """[groups, COUNT]: some sums, added over the walkers. One reduction for each would compile slowly."""
    lot: tl.tuple = ()
    for i in tl.static_range(COUNT):
        lot += (sums[FIRST + i],)
    if threads.channels_first:
        return tl.sum(
            tl.reshape(
                join_columns(lot), (thread_layout.walkers, thread_layout.across * threads.vector, COUNT)
            ),
            0,
        )
    else:
        return tl.sum(tl.reshape(join_columns(lot), (thread_layout.across, thread_layout.walkers, COUNT)), 1)
