"""The benchmark behind `tconv bench`. docs/tuning.md describes its method."""

__all__: list[str] = []
