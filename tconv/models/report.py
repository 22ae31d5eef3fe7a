"""What the model tools return."""

import sys
from collections.abc import Sequence
from typing import Generic, NoReturn, TypeVar

import torch

from tconv import terminal, torch_api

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
            headings = list(self.rows[0]._fields)  # type: ignore[attr-defined]
            lines, dropped = terminal.table(headings, self.rows, headings[-1:], width)
            for name, *_, reason in self.rows if dropped else ():
                reasons.setdefault(reason, []).append(str(name))
        notes = [f"{some(names)}: {reason}" for reason, names in reasons.items() if reason]
        return "\n".join([*lines, *(terminal.wrapped(note, width, 2) for note in (*notes, *self.notes))])


class InPlaceReport(Report[_Row]):
    """That of a function which changes a model in place. Used as that model, it names the mistake."""

    def __init__(self, function: str, rows: Sequence[_Row], notes: Sequence[str]) -> None:
        super().__init__(rows, notes)
        self.function = function

    @property
    def mistake(self) -> str:
        call = f"tconv.{self.function}(model)"
        return (
            f"this is the report of {call}, which changes the model in place and does not return it; "
            f"write `{call}`, not `model = {call}`"
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name in ("function", "mistake"):  # A copy is asked for its methods before it has its members.
            raise AttributeError(name)
        # torch.compile would wrap any callable in a function, whose errors could no longer say this.
        if torch_api.is_entry_of_compile(sys._getframe(1)):
            raise TypeError(self.mistake)
        raise AttributeError(f"there is no attribute {name!r}: {self.mistake}")

    def __call__(self, *arguments: object, **named: object) -> NoReturn:
        raise TypeError(self.mistake)

    def __getitem__(self, index: object) -> NoReturn:
        raise TypeError(f"{self.mistake}. The report's own rows are in `.rows`")


def refuse_report(model: object) -> None:
    if isinstance(model, InPlaceReport):
        raise TypeError(f"model must be a torch.nn.Module, but {model.mistake}")


def labelled_modules(model: torch.nn.Module) -> list[tuple[str, torch.nn.Module]]:
    """Each module once, under its first name."""
    refuse_report(model)
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    return [(name or "(model)", module) for name, module in paths_in(model)]


def paths_in(model: torch.nn.Module) -> list[tuple[str, torch.nn.Module]]:
    """`named_modules`, with the same names whether or not torch.compile has wrapped one."""
    parts = ((name.split("."), module) for name, module in model.named_modules())
    return [(".".join(part for part in path if part != "_orig_mod"), module) for path, module in parts]


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
