"""The way from an eager call to its plans: checks, sites and autograd Functions."""
