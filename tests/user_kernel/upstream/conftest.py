import os
import warnings
from pathlib import Path

import pytest
import triton

import tconv
from tests.user_kernel.upstream.swap import DECORATORS, Swap


@pytest.fixture(params=list(DECORATORS), ids="by_{}".format)
def decorator(request):
    """Triton's own is the baseline: what fails with it too is no fault of tconv's."""
    return request.param


@pytest.fixture
def swap(decorator, cache, monkeypatch):
    monkeypatch.setenv("TCONV_CACHE", str(cache))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", "tl.make_block_ptr is deprecated")
        warnings.filterwarnings("ignore", ".* so that key is ignored")  # Some of fla's name no parameter.
        monkeypatch.setattr(triton, "autotune", (swap := Swap(decorator, caught)).autotune)
        if decorator == "adoption":
            tconv.adopt()
        yield swap
    tconv.release()


@pytest.fixture
def checkout():
    """The folder `python` of Triton's repository."""
    named = os.environ.get("TRITON_CHECKOUT")
    if not (named and Path(named, "python", "tutorials").is_dir()):
        pytest.skip("needs TRITON_CHECKOUT to name a checkout of Triton's repository")
    return Path(named, "python").resolve()
