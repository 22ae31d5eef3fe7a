import importlib

import msgspec
import pytest

import tconv
from tconv.adoption import report, run_settings
from tconv.adoption.scope import Scope


@pytest.fixture
def library(simulator):
    """It imports the simulator's module, which a process on the CPU lacks."""
    module = importlib.import_module("tests.adoption.library")
    module.TIMINGS.clear()
    module.WARPS[:] = [4]
    yield module
    tconv.release()
    module.twice.cache.clear()


@pytest.fixture
def as_run(library, tmp_path, monkeypatch):
    """Adopts as a process of `tconv run` does. Gives a function that reads the table's rows."""

    def adopt(recording=None, most_bytes=10**9, **scope):
        (rows := tmp_path / "rows").write_bytes(b"")
        if recording:
            recording.mkdir(exist_ok=True)
        settings = run_settings.RunSettings(
            Scope.of(None, (), None), str(rows), recording and str(recording), most_bytes
        )
        monkeypatch.setenv(run_settings.VARIABLE, msgspec.json.encode(settings).decode())
        monkeypatch.setattr(report, "_written", set())
        tconv.adopt(**scope)
        return lambda: report.read(rows)

    return adopt
