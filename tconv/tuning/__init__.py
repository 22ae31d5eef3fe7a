"""Checks, times, estimates and searches configs. Only `search` imports Optuna."""

__all__: list[str] = []
