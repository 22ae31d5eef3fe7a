"""Autotuned Triton kernels for depthwise, grouped and transposed convolutions.

The names in `__all__`, and in that of `tconv.grad` and `tconv.tuning`, are the whole public interface.
"""

from tconv import grad, tuning
from tconv.functional import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
    output_shape,
)
from tconv.settings import configure, options
from tconv.version import __version__

__all__ = [
    "__version__",
    "configure",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "grad",
    "options",
    "output_shape",
    "tuning",
]
