"""Runs the command line in the test's own process."""

import json

from typer.testing import CliRunner

from tconv.cli import app


def tconv(*arguments, status=0):
    result = CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def rows(*arguments, status=0):
    return json.loads(tconv(*arguments, "--json", status=status).stdout)
