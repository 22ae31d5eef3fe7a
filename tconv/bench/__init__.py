"""The benchmark behind `tconv bench`. docs/benchmark.md describes its method."""

__all__: list[str] = []
