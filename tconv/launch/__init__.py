"""Describes, compiles, estimates and runs the launches of any kernel."""
