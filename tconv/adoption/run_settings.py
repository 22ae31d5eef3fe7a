"""What `tconv run` tells the processes of its program."""

import os

import msgspec

from tconv.adoption.scope import Scope

VARIABLE = "TCONV_RUN"


class RunSettings(msgspec.Struct):
    scope: Scope
    rows: str
    """The file to which each process adds its rows of the table."""
    recording: str | None = None
    """The folder for the calls, if they are recorded."""
    most_bytes: int = 0
    """The limit on that folder."""


def current() -> RunSettings | None:
    """None outside `tconv run`."""
    return msgspec.json.decode(text, type=RunSettings) if (text := os.environ.get(VARIABLE)) else None
