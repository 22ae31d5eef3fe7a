"""`tconv doctor`."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterable, Iterator

import typer

from tconv.cli import output
from tconv.cli.doctor import checks, self_test
from tconv.cli.doctor.checks import Finding


def doctor(cache: output.CacheOption = None, as_json: output.JsonOption = False) -> None:
    """Check the versions, the GPU and the cache, run a self-test, and say what to do about each problem."""
    findings = []
    # The variables that are found to be bad are left out for the later checks.
    with output.plain_errors(), contextlib.ExitStack() as undo:
        undo.callback(os.environ.update, os.environ.copy())
        for name, check in {
            "versions": checks.versions,
            "variables": checks.variables,
            "gpu": checks.gpus,
            "toolchain": checks.toolchain,
            "cache": lambda: checks.cache(cache),
            "self-test": self_test.run,
        }.items():
            for finding in _survived(name, check):
                findings.append(finding)
                if not as_json:
                    _print(finding)
    problems = sum(finding.status == "problem" for finding in findings)
    if as_json:
        output.print_json([finding._asdict() for finding in findings])
    else:
        print(f"\n{problems or 'No'} problem{'' if problems == 1 else 's'} found.")
    if problems:
        raise typer.Exit(1)


def _survived(name: str, check: Callable[[], Iterable[Finding]]) -> Iterator[Finding]:
    """A broken installation can fail in any way, and the other checks are then wanted most."""
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always", UserWarning)
        try:
            yield from check()
        except Exception as error:
            advice = "mend what the error names; failing that, install torch and tconv in a new environment"
            yield Finding(name, "problem", f"{type(error).__name__}: {error}", advice)
    # torch gives the reason why it cannot start CUDA as a warning.
    for message in dict.fromkeys(
        str(warning.message) for warning in heard if warning.category is UserWarning
    ):
        yield Finding(name, "note", message)


def _print(finding: Finding) -> None:
    detail = " ".join(finding.detail.split())
    output.print_text(f"{finding.status:<8} {finding.name:<14} {detail}", 24)
    if finding.advice:
        output.print_text(f"{'':<23} -> {finding.advice}", 27)
