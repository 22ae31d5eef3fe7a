"""The way from a public function to the kernels or to torch, forward and backward."""
