"""What calls share: the memos, the locks and the options, among earlier calls, threads, forks and tasks."""

import asyncio
import enum
import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import tconv
from tconv import memos
from tconv.launch.triton_api import language
from tconv.settings import current
from tests.dispatch.support import plant_times

X, W = torch.ones(1, 2, 9), torch.ones(2, 1, 3)
CALLS = {
    "dilation": lambda n: tconv.conv1d(X, W, dilation=n, groups=2),
    "stride": lambda n: tconv.conv1d(X, W, stride=[n], groups=2),
    "a pair": lambda n: tconv.conv1d(X, W, padding=[(n, 0)], groups=2),
    "groups": lambda n: tconv.conv1d(X[:, :1], W, groups=n),
    "unbatched": lambda n: tconv.conv1d(X[0], W, padding=n, groups=2),
    "output_padding": lambda n: tconv.conv_transpose1d(X, W, stride=2, output_padding=n),
    "input_size": lambda n: tconv.grad.conv1d_input((n, 2, 11), W, X, groups=2),
    "compat": lambda n: tconv.compat.conv(X.mT, W.permute(2, 1, 0), strides=n),
}


@pytest.mark.parametrize("right", [1, np.int64(1), np.int8(1)], ids=repr)
@pytest.mark.parametrize("wrong", [1.0, True, np.float64(1), np.bool_(True), np.float64(5e-324)], ids=repr)
@pytest.mark.parametrize("name", CALLS)
def test_a_value_that_only_equals_an_accepted_one_is_still_refused(name, wrong, right):
    for _ in range(2):
        CALLS[name](right)
    with pytest.raises(ValueError, match="whole numbers"):
        CALLS[name](wrong)


def test_the_same_goes_for_a_slope():
    tconv.conv1d(X, W, groups=2, activation="leaky_relu", slope=1)
    with pytest.raises(ValueError, match="finite number"):
        tconv.conv1d(X, W, groups=2, activation="leaky_relu", slope=True)


def test_numpys_numbers_enums_and_sizes_still_make_a_warm_call(monkeypatch):
    padding = enum.Enum("Padding", {"SAME": "same"}, type=str).SAME

    def calls():
        y = tconv.conv1d(
            X, W, None, np.int32(2), padding, groups=2, activation="leaky_relu", slope=np.float32(0.5)
        )
        return y, tconv.grad.conv1d_input(X.shape, W, y, 2, "same", groups=2)

    cold = calls()
    monkeypatch.setattr("tconv.eager.sites.find", None)
    torch.testing.assert_close(calls(), cold)


def test_threads_may_fill_a_memo(monkeypatch):
    monkeypatch.setattr(memos, "_MOST_KEYS", 2)
    memo, interval = {}, sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            last = pool.map(
                lambda thread: [memos.remember(memo, (thread, n), n) for n in range(20_000)][-1], range(4)
            )
            assert list(last) == [19_999] * 4
    finally:
        sys.setswitchinterval(interval)
    assert len(memo) <= 2 + 4


def forward(length, device):
    x, w = torch.ones(1, 2, length, device=device), W.to(device)
    torch.testing.assert_close(tconv.conv1d(x, w, groups=2), torch.conv1d(x, w, groups=2))


@pytest.mark.cuda
def test_a_cached_layer_does_not_wait_for_a_race(device, launched, monkeypatch):
    plant_times(monkeypatch)
    forward(9, device)
    memos.forget()
    inside, go = threading.Event(), threading.Event()
    plant_times(monkeypatch, lambda problem: (inside.set(), go.wait(), 100)[2])
    with ThreadPoolExecutor(2) as pool:
        try:
            racing = pool.submit(forward, 99, device)
            assert inside.wait(60)
            launched.clear()
            pool.submit(forward, 9, device).result(60)
            assert launched.kinds == ["fprop"] * 2  # Its check, and the call.
        finally:
            go.set()
        racing.result()


def test_a_compile_does_not_wait_for_another_and_the_interpreter_waits_for_all():
    events = []

    def enter(block):
        with block():
            events.append(block.__name__)

    with language.compiling():
        threads = [
            threading.Thread(target=enter, args=[block])
            for block in (language.interpreting, language.compiling)
        ]
        for thread in threads:
            thread.start()
        threads[1].join(60)
        assert events == ["compiling"]
    threads[0].join(60)
    assert events == ["compiling", "interpreting"]


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_child_forked_during_a_race_and_a_compile_waits_for_neither(triton_backend):
    """CUDA does not work in such a child, so its kernel runs in the interpreter."""
    inside, go = threading.Event(), threading.Event()

    def race_and_compile_slowly():
        with memos.lock_for("races"), language.compiling():
            inside.set()
            go.wait()

    def in_the_child():
        with memos.lock_for("races"):
            forward(9, "cpu")

    threading.Thread(target=race_and_compile_slowly).start()
    inside.wait()
    (child := multiprocessing.get_context("fork").Process(target=in_the_child)).start()
    go.set()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_options_stay_with_their_task():
    seen = []

    async def request(backend, turns):
        with tconv.options(backend=backend):
            for _ in range(turns):
                await asyncio.sleep(0)
                seen.append(current().backend == backend)
        seen.append(current().backend == "auto")

    async def all_of_them():
        await asyncio.gather(request("triton", 1), request("torch", 3), request("auto", 2))

    asyncio.run(all_of_them())
    assert (seen, current().backend) == ([True] * 9, "auto")
