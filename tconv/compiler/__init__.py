"""The operators that torch.compile sees, and the rules that Inductor follows for them."""
