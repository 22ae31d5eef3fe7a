"""Record, tune, export and train, end to end on `cuda` tensors: `python -m tools.main_job`."""
