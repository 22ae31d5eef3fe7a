"""Compiling on several cores."""

import ast
import sys
import threading
import time

import pytest
from triton.runtime import JITFunction

from tconv.hardware.device import target
from tconv.launch import triton_api
from tconv.launch.plan import launches_for
from tconv.launch.triton_api import compiler, language
from tests.kernels.contract import problems
from tests.oracle import Case
from tests.tasks import default_candidate


def test_no_two_threads_parse_at_once(monkeypatch, tmp_path):
    parse, parsing, overlaps = ast.parse, set(), []

    def slow_parse(*arguments, **named):
        parsing.add(thread := threading.get_ident())
        time.sleep(0.002)
        overlaps.append(len(parsing) > 1)
        parsing.remove(thread)
        return parse(*arguments, **named)

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "_binaries", {})
    monkeypatch.setattr("os.sched_getaffinity", lambda process: {0, 1})
    monkeypatch.setattr(ast, "parse", slow_parse)
    device, passes = target("sm_90"), problems(Case((1, 2, 8), (2, 1, 2), groups=2))[:2]
    launches = [
        launch for own in passes for launch in launches_for(own, default_candidate(own, device), device)
    ]
    list(triton_api.precompile(launches, device))
    assert len(compiler._binaries) == 2
    assert overlaps and not any(overlaps)


@pytest.mark.oldest
def test_a_kernels_hash_does_not_depend_on_what_was_compiled_before(monkeypatch):
    """Or a new process would miss the binaries that `tconv compile` made in another order."""
    modules = [
        module
        for name, module in sys.modules.items()
        if name.startswith("tconv.ops.") and ".kernels." in name
    ]
    functions = {
        id(own): own for module in modules for own in vars(module).values() if isinstance(own, JITFunction)
    }

    def hashes(order):
        for own in functions.values():
            monkeypatch.setattr(own, "hash", None)
            monkeypatch.setattr(own, "used_global_vals", {})
        with language.compiling():
            return {at: functions[at].cache_key for at in order}

    assert len(functions) > 50
    assert hashes(functions) == hashes(reversed(functions))
