"""What a convolution is: its geometry, its passes, their keys, and torch's own way to compute them."""
