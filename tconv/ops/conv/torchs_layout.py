"""Asks torch how a layer's result lies on a GPU, so that a kernel's lies the same."""

import torch

from tconv import torch_api
from tconv.ops.conv.problem import ROLES, ConvSpec
from tconv.runtime import eligibility


def laid_out_as_torchs(spec: ConvSpec, dtype: torch.dtype, device: torch.device) -> ConvSpec:
    """`ConvSpec.of` follows cuDNN's rule. On a GPU, torch may run a layer otherwise, and contiguous."""
    geometry, result = spec.geometry, ROLES[spec.kind][2]
    if device.type != "cuda" or result not in spec.channels_last or dtype not in eligibility.KERNEL_DTYPES:
        return spec
    transposed = spec.is_transposed
    kind_of_layer = (
        max(geometry.rank, 2),
        2 if geometry.groups > 1 else 1,
        2 if geometry.x_width > 1 else 1,
        2 if any([step > 1 for step in geometry.dilation]) else 1,  # noqa: C419 (the tracer has no generators here)
        transposed,
        1 if transposed and geometry.has_wide_output_padding else 0,
    )
    if _gives_channels_last(dtype, device, *kind_of_layer):
        return spec
    return spec._replace(channels_last=tuple([role for role in spec.channels_last if role != result]))


@torch_api.runs_when_traced
def _gives_channels_last(
    dtype: torch.dtype,
    device: torch.device,
    rank: int,
    groups: int,
    width: int,
    dilation: int,
    transposed: bool,
    output_padding: int,
) -> bool:
    """Asked of a small layer, since a trace may not know the sizes."""
    layout = torch.channels_last if rank == 2 else torch.channels_last_3d
    input, weight = (
        torch.empty(shape, dtype=dtype, device=device, memory_format=layout)
        for shape in ((2, groups * width, *[5] * rank), (groups * width, width, *[3] * rank))
    )
    arguments = [1] * rank, [0] * rank, [dilation] * rank, transposed, [output_padding] * rank, groups
    return torch_api.gives_channels_last(input, weight, None, *arguments)
