"""Short causal convolutions for language models, in place of the causal-conv1d package."""

from tconv.causal.functions import causal_conv1d_fn, causal_conv1d_update, causal_conv1d_varlen_states
from tconv.causal.installing import install, uninstall

__all__ = ["causal_conv1d_fn", "causal_conv1d_update", "causal_conv1d_varlen_states", "install", "uninstall"]
