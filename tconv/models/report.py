"""What the model tools return."""

from collections.abc import Sequence
from typing import Generic, TypeVar

import torch

_Row = TypeVar("_Row", bound=tuple[object, ...])


class Report(Generic[_Row]):
    """Prints as a table with a heading for each field of its rows, and notes below."""

    def __init__(self, rows: Sequence[_Row], notes: Sequence[str]) -> None:
        self.rows, self.notes = rows, notes

    def __repr__(self) -> str:
        if not self.rows:
            return "\n".join(self.notes)
        headings = [field.rstrip("_") for field in self.rows[0]._fields]  # type: ignore[attr-defined]
        cells = [headings, *([_cell(value) for value in row] for row in self.rows)]
        # A column that is empty throughout, as the times are without a GPU, is left out.
        columns = [column for column in zip(*cells, strict=True) if set(column[1:]) != {"-"}]
        padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
        return "\n".join([*("  ".join(line).rstrip() for line in zip(*padded, strict=True)), *self.notes])


def labelled_modules(model: torch.nn.Module) -> list[tuple[str, torch.nn.Module]]:
    """Each module once, under its first name."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    return [(name or "(model)", module) for name, module in model.named_modules()]


def _cell(value: object) -> str:
    if isinstance(value, dict):
        return " ".join(f"{name}={item}" for name, item in value.items())
    return "-" if value is None else f"{value:.1f}" if isinstance(value, float) else str(value)
