"""The names that a workload may use for each value, and the advice for one that it may not."""

import difflib
import reprlib
from collections.abc import Mapping

from tconv.errors import ArgumentError
from tconv.ops.conv import activation
from tconv.ops.conv_norm.problem import BATCH, FUSED_ACTIVATIONS, FUSED_PASSES, RUNNING

Vocabulary = Mapping[str, tuple[str, ...]]
"""Each value's own name, and its others in lower case."""

DTYPES = {
    "bfloat16": ("bf16",),
    "float16": ("fp16", "f16", "half"),
    "float32": ("fp32", "f32", "float"),
    "float64": ("fp64", "f64", "double"),
}
LAYOUTS = {
    "contiguous": ("contiguous_format", "channels_first", "ncl", "ncw", "nchw", "ncdhw"),
    "channels_last": ("channels_last_3d", "nlc", "nwc", "nhwc", "ndhwc"),
}
PASSES = dict.fromkeys(("forward", "input_grad", "weight_grad", "backward", *FUSED_PASSES), ())
PADDINGS = {"valid": (), "same": (), "causal": ()}

ACTIVATIONS = {
    **dict.fromkeys(activation.NAMES, ()),
    "linear": ("none", "identity"),
    "leaky_relu": ("leakyrelu",),
    "silu": ("swish",),
    "hardswish": ("hard_swish",),
    "gelu_tanh": ("gelu_pytorch_tanh",),
}

NORMS_BEFORE = {name: ACTIVATIONS[name] for name in FUSED_ACTIVATIONS}
NORMS_AFTER = dict.fromkeys((BATCH, RUNNING), ())

_brief = reprlib.Repr()
_brief.maxstring = 80


def shown(value: object) -> str:
    """A value from a file, short enough for a message."""
    return _brief.repr(value)


def operations(rank: int) -> Vocabulary:
    transposed = (f"conv_transpose{rank}d", f"convtranspose{rank}d", "convtranspose")
    return {"conv": (f"conv{rank}d",), "conv_transpose": transposed}


def meaning(field: str, value: object, vocabulary: Vocabulary) -> str:
    """The value's own name. Case, spaces, "torch." and a hyphen for an underscore make no difference."""
    names = {other: name for name, others in vocabulary.items() for other in (name, *others)}
    word = ""
    if isinstance(value, str):
        word = value.strip().lower().removeprefix("torch.").replace("-", "_").replace(" ", "_")
    if word in names:
        return names[word]
    close = difflib.get_close_matches(word[:80], names, n=1)
    advice = f"did you mean {names[close[0]]!r}?" if close else f"choose from {', '.join(vocabulary)}"
    raise ArgumentError(f"{field} {shown(value)} is unknown; {advice}")


def require_field(field: str, allowed: tuple[str, ...]) -> None:
    if field not in allowed:
        close = difflib.get_close_matches(field[:80].strip().lower(), allowed, n=1)
        advice = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(allowed)}"
        raise ArgumentError(f"the field {shown(field)} is unknown; {advice}")
