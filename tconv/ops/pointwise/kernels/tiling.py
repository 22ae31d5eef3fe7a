"""The configs of the two pointwise families, and their defaults."""

import functools
from collections.abc import Callable, Iterable

from tconv.hardware.device import DeviceInfo
from tconv.launch.family import Config, combinations
from tconv.launch.sizes import next_power_of_2
from tconv.ops.pointwise.kernels import costs
from tconv.ops.pointwise.kernels.costs import LEAST_WIDTH, WARPS_PER_SM, Needs
from tconv.ops.pointwise.problem import PointwiseProblem

_RESTS = {"warps": (4, 8), "stages": (2, 3, 4)}
_PROGRAMS_PER_SM = (1, 2, 3)
# By `Needs.registers`: those of a default, and those of a tile that is still worth a trial.
_SAFE_REGISTERS, _MOST_REGISTERS = 245, 300
# Off the tensor cores a thread's multiply-adds are unrolled, and it holds their operands.
_MOST_PRODUCTS = 256

NeedsOf = Callable[[PointwiseProblem, Config, DeviceInfo], Needs]


def _widths(channels: int, most: int) -> list[int]:
    widest = min(max(next_power_of_2(channels), LEAST_WIDTH), most)
    return [LEAST_WIDTH << doublings for doublings in range((widest // LEAST_WIDTH).bit_length())]


def _fitting(
    problem: PointwiseProblem, info: DeviceInfo, needs_of: NeedsOf, tiles: Iterable[Config]
) -> list[Config]:
    """The first is the least, and is kept even if it spills."""
    (least, *others), has_tensor_cores = tiles, problem.dot_type not in ("float32", "float64")

    def fits(tile: Config) -> bool:
        multiply_adds, registers, shared_bytes = needs_of(problem, tile, info)
        is_short = has_tensor_cores or multiply_adds <= _MOST_PRODUCTS * tile["warps"] * info.warp_size
        return is_short and registers <= _MOST_REGISTERS and shared_bytes <= info.shared_bytes

    return [least, *filter(fits, others)]


def product_space(problem: PointwiseProblem, info: DeviceInfo) -> list[Config]:
    """Only a program that keeps its weights takes several tiles of pixels."""
    k, n = (_widths(channels, 256) for channels in costs.product_sizes(problem))
    tiles = combinations(block_m=(32, 64, 128), block_n=n, block_k=k, **_RESTS)
    return [
        tile | {"programs_per_sm": count}
        for tile in _fitting(problem, info, costs.product_needs, tiles)
        for count in (_PROGRAMS_PER_SM if costs.keeps_weights(problem, tile) else (1,))
    ]


def backward_space(problem: PointwiseProblem, info: DeviceInfo) -> list[Config]:
    x, y = _widths(problem.geometry.x_channels, 256), _widths(problem.geometry.y_channels, 512)
    tiles = combinations(block_m=(16, 32, 64, 128), block_x=x, block_y=y, **_RESTS)
    fitting = _fitting(problem, info, costs.backward_needs, tiles)
    return [tile | {"programs_per_sm": count} for tile in fitting for count in _PROGRAMS_PER_SM]


def _safest(
    problem: PointwiseProblem, info: DeviceInfo, needs_of: NeedsOf, configs: list[Config]
) -> list[Config]:
    """Those that do not spill, leave room for `WARPS_PER_SM` and have three stages, as far as any do."""

    def faults(config: Config) -> tuple[float, ...]:
        _, registers, shared_bytes = needs_of(problem, config, info)
        is_crowded = WARPS_PER_SM // config["warps"] * shared_bytes > info.shared_bytes
        return max(registers, _SAFE_REGISTERS), is_crowded, config["stages"] != 3

    fewest = min(found := list(map(faults, configs)))
    return [config for config, own in zip(configs, found, strict=True) if own == fewest]


def _fills_an_sm(config: Config) -> bool:
    return config["warps"] * config["programs_per_sm"] == WARPS_PER_SM


def _product_clocks(problem: PointwiseProblem, config: Config, info: DeviceInfo) -> float:
    return costs.product_cost(problem, config, info).clocks(config["warps"], info)


@functools.lru_cache(256)  # A backward pass in two kernels asks whenever its launches are listed.
def product_default(problem: PointwiseProblem, info: DeviceInfo) -> Config:
    space = product_space(problem, info)
    filling = [config for config in space if _fills_an_sm(config) or not costs.keeps_weights(problem, config)]
    safest = _safest(problem, info, costs.product_needs, filling)
    return min(safest, key=lambda config: _product_clocks(problem, config, info))


def _cautious_backward_needs(problem: PointwiseProblem, config: Config, info: DeviceInfo) -> Needs:
    """SiLU in a tall tile needs more registers. The space must not shrink, so only the default heeds that."""
    if problem.fusion.before == "silu" and config["block_m"] > 32:
        return costs.backward_needs(problem, config, info, with_sums=3.7)
    return costs.backward_needs(problem, config, info)


def backward_default(problem: PointwiseProblem, info: DeviceInfo) -> Config:
    dx_clocks = _product_clocks(problem, product_default(problem, info), info)

    def clocks(config: Config) -> float:
        own = costs.backward_cost(problem, config, info).clocks(config["warps"], info)
        return own if costs.gives_dx(problem, config) else own + dx_clocks

    filling = list(filter(_fills_an_sm, backward_space(problem, info)))
    return min(_safest(problem, info, _cautious_backward_needs, filling), key=clocks)
