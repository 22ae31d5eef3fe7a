"""The sliding kernel with its prologue and its reducing epilogue: a depthwise layer between batch norms.

It slides, since a cell is then normalized and activated about 1.5 times, where a tile would do so 2.25 times.
"""

from tconv.fused.work import BATCH, FUSED_FORWARD, FusedPass
from tconv.hardware.device import Device
from tconv.kernels.common.epilogue import epilogue_of
from tconv.kernels.depthwise import slide
from tconv.kernels.depthwise.norms import moments_of, norm_of
from tconv.kernels.depthwise.tiling import Style
from tconv.launch.family import Config, Family, Scope
from tconv.launch.launch import Launch

# The norms' terms and sums for 8 channels would not fit in a thread's registers.
_STYLE = Style(sliding=True, widest=4)


def _launches(work: FusedPass, config: Config, device: Device) -> list[Launch]:
    launch, walks = slide.launch_of(work.layer, config, device)
    moments, merging = moments_of(work, walks) if work.fusion.after == BATCH else (None, None)
    arguments = dict(
        launch.arguments,
        epilogue=epilogue_of(work.layer)._replace(kept=None, origin=None),
        before=norm_of(work, 0),
        after=norm_of(work, 1),
        moments=moments,
    )
    return [launch._replace(arguments=arguments), *filter(None, [merging])]


FAMILY = Family(
    "fused_forward",
    1,
    Scope((FUSED_FORWARD,)),
    lambda work: True,
    lambda work, device: slide.space(work.layer, device, _STYLE),
    lambda work, device: slide.default(work.layer, device, _STYLE),
    _launches,
)
