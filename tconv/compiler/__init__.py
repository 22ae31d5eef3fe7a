"""The operators that torch.compile sees, and the rules that Inductor follows for them."""

# These give the operators their implementations, which a graph from disk may call without a trace.
from tconv.compiler import causal, conv_norm, conv_passes, planned  # noqa: F401
