"""What a gpu-check folder's run.json holds."""

from typing import Literal, TypedDict

Status = int | Literal["timed out", "skipped"]


class Trial(TypedDict):
    config: str
    measured_us: float | None
    bound_us: float | None
    failure: str | None


PassTrials = TypedDict("PassTrials", {"name": str, "pass": str, "trials": list[Trial]})


class _Ending(TypedDict):
    name: str
    status: Status
    seconds: int


class StepRecord(_Ending, total=False):
    output: str
    """Only of a step that is quoted."""
    rows: int
    """Only of a step that printed JSON."""
    estimates: list[PassTrials]
    last_line: str
    """Every saved record has it."""


class _Run(TypedDict):
    command: str
    device: str
    environment: dict[str, str]
    date: str
    phase: int
    steps: list[StepRecord]


class Report(_Run, total=False):
    lacks: str | None
