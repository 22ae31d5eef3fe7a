"""The kernels of a layer with its batch norms. Importing this package imports Triton."""
