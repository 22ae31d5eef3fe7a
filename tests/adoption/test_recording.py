"""Recorded calls: what their files hold, and how `tconv tune` searches them."""

import contextlib
import json
import zipfile

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import tconv
from tconv import memos
from tconv.adoption import recording, stored_calls
from tconv.cache.store import Store
from tconv.cli import kernels
from tconv.errors import MismatchError
from tconv.ops.user_kernel import widening
from tconv.ops.user_kernel.check import Check
from tconv.ops.user_kernel.selection import Selection
from tconv.tuning import tuner, workers
from tests import commands

pytestmark = [pytest.mark.cuda, pytest.mark.oldest]


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """The folder. Its trials stay in this process, and go round three launch options."""
    monkeypatch.setattr(tuner, "Pool", lambda *arguments: workers.Inline())
    monkeypatch.setattr(widening, "AXES", {"num_warps": (2, 4, 8), "num_stages": (3,), "maxnreg": (None,)})
    return tmp_path / "calls"


@pytest.fixture
def recorded(calls, library, as_run):
    rows = as_run(calls)
    assert (library.served(library.twice), library.TIMINGS) == ((7, 4), [])
    assert [row.note for row in rows()] == ["recorded"]
    tconv.release()
    (path,) = calls.iterdir()
    return path


def tune(*arguments):
    return commands.rows("tune", *arguments)


def rebuilt(path):
    header = recording.header_of(path)
    return stored_calls.rebuilt(header, recording.contents_of(path, header), torch.device("cuda"))[1]


def test_a_wider_winner_serves_from_an_export_but_only_its_own_binary(recorded, library, as_run, tmp_path):
    (row,) = tune(recorded.parent, "--wider")
    assert (row["tried"], row["disagreed"], row["gain"], row["wider_gain"]) == (6, 1, 3.5, 2)
    assert tune(recorded.parent, "--wider") == [row | {"tried": 0, "disagreed": None}]
    commands.tconv("cache", "export", exported := tmp_path / "tuned.json")
    memos.forget()
    tconv.configure(cache=exported)
    library.TIMINGS.clear()
    as_run()
    library.cudasim.launches.clear()
    assert (library.served(library.twice), len(library.cudasim.launches)) == ((4, 8), 1)
    assert library.twice.best_config.num_warps == 8
    assert library.doubled(library.twice, x := library.randn(101)[1:]).equal(2 * x)
    assert (library.twice.best_config, library.TIMINGS) == (library.twice.configs[1], [])


def test_a_plain_kernel_gets_launch_options(calls, library, as_run, monkeypatch):
    monkeypatch.setattr("tconv.adoption.kernels.own_timer", lambda autotuner: library.timer)
    as_run(calls)
    wrapped = triton.heuristics({"BLOCK": lambda given: 32})(library.plain)
    assert library.served(wrapped, num_warps=2) == (4, 2)
    assert [row["note"] for row in tune(calls)] == ["the only config"]
    with monkeypatch.context() as patch:  # A worker would find the timer in a module.
        patch.setattr(widening.pickling, "by_file", contextlib.nullcontext)
        assert [row["config"]["num_warps"] for row in tune(calls, "--wider")] == [8]
    as_run()
    assert [library.served(wrapped, num_warps=warps) for warps in (2, 1)] == [(4, 8), (4, 1)]
    torch.compiler.reset()
    torch.compile(lambda x: library.doubled(wrapped, x, num_warps=2), backend="aot_eager")(library.randn(100))
    assert library.WARPS[-1] == 8
    monkeypatch.setattr(library.plain, "pre_run_hooks", [])  # So that a repeated launch takes its short way.
    for n, warps in ((100, 8), (96, 2), (100, 8), (96, 2)):
        binary = wrapped[library.over(n)](x := library.randn(n), out := torch.zeros_like(x), n, num_warps=2)
        assert (out.equal(2 * x), binary.metadata.num_warps) == (True, warps)


def test_a_plain_kernels_own_run_sees_every_launch(calls, library, as_run):
    class Counting(triton.JITFunction):
        def run(self, *arguments, warmup, **keywords):
            launches.append(not warmup)
            return super().run(*arguments, warmup=warmup, **keywords)

    launches, kernel = [], Counting(library.plain.fn)
    as_run(calls)
    assert ([library.served(kernel, BLOCK=32)[0] for _ in range(3)], sum(launches)) == ([4] * 3, 3)


def test_a_wider_winner_that_does_not_repeat_is_dropped(recorded, monkeypatch):
    def race(*arguments):
        raise MismatchError("it has a race")

    monkeypatch.setattr(Check, "require_steady", race)
    (row,) = tune(recorded, "--wider")
    assert (row["config"]["num_warps"], row["note"]) == (4, "not widened: it has a race")


def test_a_search_that_its_budget_ends_stores_nothing_and_resumes(recorded, library, cache, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("time.monotonic", lambda: 100.0 * len(library.TIMINGS))
        (row,) = tune(recorded, "--budget", "50s")
    assert ("after 1 trials" in row["note"], Store(cache).entries()) == (True, [])
    (row,) = tune(recorded)
    assert (row["tried"], row["disagreed"], row["config"]["BLOCK"]) == (2, 1, 32)


def test_ranks_share_the_keys(calls, library, as_run):
    as_run(calls)
    for x in (library.randn(100), library.randn(101)[1:], library.randn(40)):
        library.doubled(library.twice, x)
    shares = [[header.title for _, header in kernels.share_of([calls], rank, 2)] for rank in range(2)]
    assert sorted(shares) == [["n=100 float32"] * 2, ["n=40 float32"]]


def test_a_call_on_zeros_gives_way_to_a_real_one(calls, library, as_run):
    for values in ([0, 3], [0]):
        as_run(calls)
        for value in values:
            library.doubled(library.twice, torch.full((100,), float(value), device="cuda"))
    (path,) = calls.iterdir()
    assert rebuilt(path).named["x"].tolist() == [3] * 100


@triton.jit
def negated(values):
    return -values


@triton.jit
def of_every_kind(columns, same, row, pair, tile, bits, absent, limit, KIND: tl.constexpr, ACT: tl.constexpr):
    value = (
        tl.load(columns) + tl.load(row) + tl.load(pair[0]) + pair[1] + tl.sum(tile.load([0])) + tl.load(bits)
    )
    tl.store(same, tl.minimum(ACT(value), limit).to(KIND))


def test_a_recording_has_only_what_is_viewed_and_lies_as_the_call_did(calls, as_run, monkeypatch):
    monkeypatch.setattr(Selection, "launch", lambda *arguments: None)  # The simulator has no descriptors.
    secret = torch.tensor(123456.0).numpy().tobytes()
    whole = torch.full((4, 6), 123456.0).cuda()
    whole[1:, 1:3] = torch.arange(6.0).view(3, 2).cuda()
    row, ones = torch.tensor([7.0]).cuda().expand(5), torch.ones(4, device="cuda")
    tile, bits = TensorDescriptor.from_tensor(ones, [4]), triton.reinterpret(ones, tl.int32)
    rows = as_run(calls)
    given = (whole[1:, 1:3], whole[2, 1:3], row, (ones, 2), tile, bits, None, float("inf"))
    of_every_kind[1,](*given, KIND=tl.float32, ACT=negated)
    assert [row.note for row in rows()] == ["recorded"]
    (path,) = calls.iterdir()
    assert secret not in path.read_bytes()
    named = rebuilt(path).named
    assert (named["columns"].tolist(), named["columns"].stride()) == ([[0, 1], [2, 3], [4, 5]], (6, 1))
    assert (named["same"].data_ptr() - named["columns"].data_ptr(), named["columns"].data_ptr() % 16) == (
        24,
        12,
    )
    assert (named["row"].tolist(), named["row"].stride(), named["pair"][1]) == ([7] * 5, (0,), 2)
    assert (named["tile"].block_shape, named["bits"].dtype) == ([4], tl.int32)
    assert [named[name] for name in ("absent", "limit", "KIND", "ACT")] == [
        None,
        float("inf"),
        tl.float32,
        negated,
    ]


@triton.jit
def by_address(table):
    tl.store(tl.load(table).to(tl.pointer_type(tl.float32)), 1.0)


def test_what_cannot_be_recorded_still_runs_and_its_row_says_why(calls, library, as_run):
    rows, target = as_run(calls, most_bytes=500), torch.zeros(1, device="cuda")
    by_address[1,](torch.tensor([target.data_ptr()]).cuda())
    assert (target.item(), library.served(library.twice), library.served(library.tuned(), 50)) == (
        1,
        (7, 4),
        (4, 4),
    )
    notes = [row.note for row in rows()]
    for note, cause in zip(
        notes, ("by its address", "raise --record-limit", "inside a function"), strict=True
    ):
        assert note.startswith("not recorded: ") and cause in note
    assert not list(calls.iterdir())


def rewritten(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    change(header := json.loads(members["call.json"]))
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (members | {"call.json": json.dumps(header)}).items():
            archive.writestr(name, content)


def flipped(path):
    content = bytearray(path.read_bytes())
    content[content.index(b"0.bin") + 20] ^= 1
    path.write_bytes(content)


FAULTS = {
    "is torn, or no recorded call: File is not a zip": lambda path: path.write_bytes(path.read_bytes()[:-30]),
    "no item named 'call.json'": lambda path: torch.save({}, path),
    "Bad CRC": flipped,
    "it is version 2": lambda path: rewritten(path, lambda header: header.update(version=2)),
    "not as its header says": lambda path: rewritten(
        path, lambda header: header["views"][0].update(shape=[9])
    ),
    "record it again": lambda path: rewritten(path, lambda header: header.update(key="other")),
    "set PYTHONPATH": lambda path: rewritten(path, lambda header: header["kernel"].update(module="gone")),
    "is a program": lambda path: rewritten(
        path, lambda header: header["kernel"].update(module="pip.__main__")
    ),
    "has no recorded call": lambda path: path.unlink(),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_torn_foreign_or_stale_file_gets_a_clear_error(message, recorded, cache):
    FAULTS[message](recorded)
    # What is wrong with a file's header stops the command before its work.
    is_late = message in ("Bad CRC", "record it again", "set PYTHONPATH", "is a program")
    result = commands.tconv("tune", recorded.parent, status=1 if is_late else 2)
    assert message in result.stderr and str(recorded.parent) in result.stderr
    assert not Store(cache).entries()
