"""Record, tune, export and train, end to end on the compiled kernels: `python -m tools.main_job`."""
