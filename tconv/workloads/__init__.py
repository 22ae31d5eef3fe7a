"""Lists of layers, and the offline work on them."""
