"""The sliding kernel with its prologue and its reducing epilogue: a depthwise layer between batch norms.

It slides, since a cell is then normalized and activated about 1.5 times, where a tile would do so 2.25 times.

- The first norm and its activation are applied to each loaded row. Padding loads as 0 and gets no shift, so
  it stays 0.
- A second norm with running statistics scales the taps, and the sums start from its shift.
- A second norm in training gets its statistics from the rounded outputs. `merge_moments` joins the threads'.
- In `pooling_forward` each thread sums its outputs, and `reduce_splits` joins those of a plane.
"""

from tconv.hardware.device import DeviceInfo
from tconv.launch.family import Config, Family, Scope
from tconv.launch.launch import Launch
from tconv.ops.conv.kernels.common.epilogue import epilogue_of
from tconv.ops.conv.kernels.common.indexing import Indexer
from tconv.ops.conv.kernels.common.pooling import pool_for
from tconv.ops.conv.kernels.depthwise import slide
from tconv.ops.conv.kernels.depthwise.tiling import Style
from tconv.ops.conv_norm.kernels.norms import moments_of, norm_of
from tconv.ops.conv_norm.problem import FORWARD_PASSES, POOLING_FORWARD, ConvNormProblem

# The norms' terms and sums for 8 channels would not fit in a thread's registers.
_STYLE = Style(sliding=True, widest=4)


def _launches(problem: ConvNormProblem, config: Config, info: DeviceInfo) -> list[Launch]:
    launch, walks = slide.launch_of(problem.layer, config, info)
    pool, (moments, second_stage) = None, moments_of(problem, walks * problem.geometry.batch)
    if problem.kind == POOLING_FORWARD:
        pool, *second_stage = pool_for(Indexer(problem.layer), problem.tensor("pooled"), walks)
    arguments = dict(
        launch.arguments,
        epilogue=epilogue_of(problem.layer)._replace(saved=None, origin=None),
        before=norm_of(problem, 0),
        after=norm_of(problem, 1),
        moments=moments,
        pool=pool,
    )
    return [launch._replace(arguments=arguments), *second_stage]


FAMILY = Family(
    "fused_forward",
    1,
    Scope(FORWARD_PASSES),
    lambda problem: True,
    lambda problem, info: slide.space(problem.layer, info, _STYLE),
    lambda problem, info: slide.default(problem.layer, info, _STYLE),
    _launches,
)
