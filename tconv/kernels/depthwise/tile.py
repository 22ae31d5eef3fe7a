"""Depthwise fprop and dgrad on a register tile.

A thread owns a small tile of the result for VECTOR channels. It loads the filter and the tile's
window once, and every product then comes from registers: a 4x4 tile of a 3x3 filter takes 2.25
loads an output where one load for each tap takes 9. There is no loop, so all loads are in flight
together, and no shared memory.

In dgrad the tile holds every phase of the stride. The stencil lists only the taps that reach each
cell, so dy is loaded once, nothing is multiplied by a stuffed zero, and the stores are dense.
"""

import itertools
import math
from typing import Any

import triton
import triton.language as tl

from tconv.device import Device
from tconv.kernels.depthwise import stencil as stencils
from tconv.kernels.depthwise.registers import load_cells, load_filter, load_per_channel, locate_cells
from tconv.kernels.depthwise.stencil import Stencil
from tconv.kernels.epilogue import store_result
from tconv.kernels.family import Config, Family
from tconv.kernels.indexing import Indexer, View, program_index, unravel, zero_sums
from tconv.kernels.launch import Buffer, Launch, ceil_div
from tconv.problem import Problem


@triton.jit
def depthwise_tile(
    source: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    result: tl.tensor,
    source_view: View,
    weight_view: View,
    result_view: View,
    batch: tl.tensor,
    tile_counts: tl.tuple,
    stencil: Stencil,
    tap_offsets: tl.tuple,
    CHANNELS: tl.constexpr,
    THREADS: tl.constexpr,
    VECTOR: tl.constexpr,
    ADJACENT_CHANNELS: tl.constexpr,
    DENSE_FILTER: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    VECTORS: tl.constexpr = CHANNELS // VECTOR

    # Neighbouring threads follow the axis that is adjacent in memory.
    thread = program_index(WIDE) * THREADS + tl.arange(0, THREADS)[:, None]
    if ADJACENT_CHANNELS:
        channel = thread % VECTORS * VECTOR
        sample, tile = unravel(thread // VECTORS, tile_counts)
    else:
        plane, tile = unravel(thread, tile_counts)
        channel = plane % VECTORS * VECTOR
        sample = plane // VECTORS
    channels = channel + tl.arange(0, VECTOR)[None, :]
    live = sample < batch

    pointers, masks = locate_cells(source, source_view, stencil.window, sample, channels, tile, live)
    window = load_cells(pointers, masks)
    taps = load_filter(weight, weight_view, tap_offsets, channel, VECTOR, DENSE_FILTER)
    if bias is not None:
        bias = load_per_channel(bias + channel, 1, VECTOR)

    zeros = zero_sums((THREADS, VECTOR), source)
    pointers, masks = locate_cells(result, result_view, stencil.tile, sample, channels, tile, live)
    for cell in tl.static_range(len(pointers)):
        store_result(
            pointers[cell], _sum_products(zeros, window, taps, stencil.terms[cell]), masks[cell], bias
        )


@triton.jit
def _sum_products(sums: tl.tensor, window: tl.tuple, taps: tl.tuple, terms: tl.tuple) -> tl.tensor:
    for term in tl.static_range(len(terms)):
        sums = tl.fma(window[terms[term][0]], taps[terms[term][1]], sums)
    return sums


def _supports(problem: Problem) -> bool:
    return problem.kind != "wgrad" and stencils.is_plain_depthwise(problem)


def _space(problem: Problem, device: Device) -> list[Config]:
    return [{**tile, "warps": warps} for tile in stencils.tile_space(problem) for warps in (2, 4, 8)]


def _default(problem: Problem, device: Device) -> Config:
    return {**stencils.best_tile(problem, most_registers=128), "warps": 4}


def _launches(problem: Problem, config: Config, device: Device) -> list[Launch]:
    source, _, result = problem.roles
    geometry, indexer = problem.geometry, Indexer(problem)
    stencil = stencils.stencil_for(problem, config)
    tile_counts = stencils.tile_counts(problem, stencil)
    threads = config["warps"] * device.warp_size
    tap_offsets: tuple[Any, ...] = tuple(
        sum(k * stride for k, stride in zip(tap, problem.w.strides[2:], strict=True))
        for tap in itertools.product(*map(range, geometry.kernel))
    )
    launch = Launch(
        depthwise_tile,
        ceil_div(geometry.batch * math.prod(tile_counts) * geometry.groups // config["vector"], threads),
        (
            Buffer.of(problem, source),
            Buffer.of(problem, "w"),
            Buffer.bias(problem),
            Buffer.of(problem, result),
        ),
        (
            *(indexer.view(role) for role in problem.roles),
            indexer.number(geometry.batch),
            indexer.divisors(tile_counts),
            stencil,
            tuple(map(indexer.number, tap_offsets)) if indexer.wide else tap_offsets,
            geometry.groups,
            threads,
            config["vector"],
            stencils.has_adjacent_channels(problem),
            problem.w.is_dense(geometry.w_shape, channels_last=False),
            indexer.wide,
        ),
        config["warps"],
    )
    return [launch]


FAMILY = Family("depthwise_tile", 1, _supports, _space, _default, _launches)
