"""Short depthwise filters along sequences: what their passes are, and torch's way to compute them."""
