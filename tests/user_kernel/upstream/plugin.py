"""A plugin for Triton's own tests. They bring their own timers."""

import pytest
import triton
import triton.testing

import tconv
from tests.user_kernel.upstream.swap import DECORATORS
from tools import cudasim


def pytest_addoption(parser):
    parser.addoption("--decorator", choices=list(DECORATORS), required=True)


def briefly(timer, **milliseconds):
    return lambda *arguments, **keywords: timer(*arguments, **keywords | milliseconds)


@pytest.fixture(autouse=True)
def swapped(request, tmp_path, monkeypatch):
    """Most of the tests' kernels have one name, and no test expects the winner of another."""
    monkeypatch.setattr(triton, "autotune", DECORATORS[request.config.getoption("--decorator")])
    if cudasim.is_active():  # A millisecond of the simulator's is hundreds of launches.
        monkeypatch.setattr(triton.testing, "do_bench", briefly(triton.testing.do_bench, warmup=0, rep=0))
        timer = briefly(triton.testing.do_bench_cudagraph, rep=0.01)
        monkeypatch.setattr(triton.testing, "do_bench_cudagraph", timer)
    with tconv.options(cache=tmp_path):
        yield
