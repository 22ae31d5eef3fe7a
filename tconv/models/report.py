"""What the model tools return."""

import sys
from collections.abc import Sequence
from typing import Generic, TypeVar

import torch

from tconv import terminal

_Row = TypeVar("_Row", bound=tuple[object, ...])


class Report(Generic[_Row]):
    """Prints as a table with a heading for each field of its rows, and notes below.

    The last field is a reason, which joins the notes if the table is too wide.
    """

    def __init__(self, rows: Sequence[_Row], notes: Sequence[str]) -> None:
        self.rows, self.notes = rows, notes

    def __repr__(self) -> str:
        width, lines, reasons = terminal.width_of(sys.stdout), list[str](), dict[object, list[str]]()
        if self.rows:
            headings = [field.rstrip("_") for field in self.rows[0]._fields]  # type: ignore[attr-defined]
            lines, dropped = terminal.table(headings, self.rows, headings[-1:], width)
            for name, *_, reason in self.rows if dropped else ():
                reasons.setdefault(reason, []).append(str(name))
        notes = [f"{some(names)}: {reason}" for reason, names in reasons.items() if reason]
        return "\n".join([*lines, *(terminal.wrapped(note, width, 2) for note in (*notes, *self.notes))])


def labelled_modules(model: torch.nn.Module) -> list[tuple[str, torch.nn.Module]]:
    """Each module once, under its first name."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    return [(name or "(model)", module) for name, module in paths_in(model)]


def paths_in(model: torch.nn.Module) -> list[tuple[str, torch.nn.Module]]:
    """`named_modules`, with the same names whether or not torch.compile has wrapped one."""
    parts = ((name.split("."), module) for name, module in model.named_modules())
    return [(".".join(part for part in path if part != "_orig_mod"), module) for path, module in parts]


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
