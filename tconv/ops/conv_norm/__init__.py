"""A depthwise 2D layer with the batch norms round it: its passes, and their reference in torch."""
