"""What every operator shares: the one way from a problem to the kernels that serve it."""
