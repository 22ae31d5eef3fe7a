"""Autotuned Triton kernels for depthwise, grouped and transposed convolutions.

The names in `__all__`, and in those of `tconv.causal`, `tconv.compat`, `tconv.grad`, `tconv.nn` and
`tconv.tuning`, are the whole public interface.
"""

from tconv import causal, compat, grad, nn, tuning
from tconv.adoption import adopt, release
from tconv.functional import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
    output_shape,
)
from tconv.models.conversion import convert, revert
from tconv.models.explanation import explain
from tconv.models.interception import disable, enable
from tconv.models.lowering import lower
from tconv.models.recording import record
from tconv.models.warming import warm_up
from tconv.ops.user_kernel import autotune
from tconv.settings import configure, options
from tconv.version import __version__

__all__ = [
    "__version__",
    "adopt",
    "autotune",
    "causal",
    "compat",
    "configure",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "convert",
    "disable",
    "enable",
    "explain",
    "grad",
    "lower",
    "nn",
    "options",
    "output_shape",
    "record",
    "release",
    "revert",
    "tuning",
    "warm_up",
]
