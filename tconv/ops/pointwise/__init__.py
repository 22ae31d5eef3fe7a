"""A 1x1 layer beside a depthwise one, with the batch norms between them. It has the passes of `conv_norm`."""
