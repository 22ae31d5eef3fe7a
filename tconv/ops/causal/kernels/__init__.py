"""Short depthwise filters along sequences: causal ones, and the one-pass backward of any."""
