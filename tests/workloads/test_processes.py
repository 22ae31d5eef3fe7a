"""Real processes that write at once, crash, hang and are killed."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import pytest
import torch

import tconv
from tconv.cache.entry import read_entry
from tconv.cache.store import Store
from tconv.errors import TconvError
from tconv.hardware.device import target
from tconv.launch import estimate
from tconv.tuning import workers
from tconv.tuning.race import Race
from tconv.workloads import workload
from tests.rigged import plant_kernel_times
from tests.tasks import all_candidates
from tests.tuning.test_search import trials_in

ROOT = Path(__file__).parents[2]
LAYER = {"input": [2, 32, 20], "weight": [32, 16, 3], "groups": 2, "passes": ["forward"]}
PROBLEM, TARGET = workload.parse_layer(LAYER).problem("forward"), target("sm_90")
CANDIDATES = list(map(str, all_candidates(PROBLEM, TARGET)))


class Rig:
    def __init__(self, folder):
        self.layers, self.log = folder / "my layers.json", folder / "ran.jsonl"
        self.layers.write_text(json.dumps(LAYER))
        self.log.touch()
        self.started = []

    def start(self, *arguments, faults=(), launcher=()):
        command = [sys.executable, *launcher, "-m", "tests.rigged", "tune", self.layers, "--json", *arguments]
        faults = json.dumps({CANDIDATES[position]: fault for position, fault in dict(faults).items()})
        environment = {**os.environ, "RIG_LOG": str(self.log), "RIG_FAULTS": faults}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        self.started.append(subprocess.Popen(list(map(str, command)), cwd=ROOT, env=environment, **pipes))
        return self.started[-1]

    def run(self, *arguments, **named):
        process = self.start(*arguments, **named)
        output, errors = process.communicate(timeout=240)
        assert process.returncode == 0, errors
        return output

    def ran(self):
        return [json.loads(line) for line in self.log.read_text().splitlines()]


@pytest.fixture
def rig(simulator, tmp_path):
    yield (rig := Rig(tmp_path))
    for process in rig.started:
        process.kill()
        process.communicate()


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_ended(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


@pytest.mark.parametrize(
    "faults",
    [
        {"wrong": "values differ", "hang": "time limit of 4 s", "crash": "died (Segmentation fault)"},
        pytest.param(
            {
                "illegal access": "illegal memory access",
                "compiler crash": "status 70: LLVM ERROR: out of luck",
            },
            marks=pytest.mark.slow,
        ),
    ],
    ids=["running", "others"],
)
@pytest.mark.long
@pytest.mark.cuda
def test_a_faulty_candidate_costs_one_trial_and_its_reason_is_kept(faults, rig):
    # A compile must not meet the time limit.
    estimate.prepare([(PROBLEM, candidate) for candidate in all_candidates(PROBLEM, TARGET)[:5]], TARGET)
    (row,) = json.loads(rig.run("--trials", 5, "--timeout", "4s", faults=enumerate(faults)))
    trials, winner = trials_in(row["study"]), " ".join(f"{k}={v}" for k, v in row["config"].items())
    assert (row["trials"], f"{row['family']} {winner}") == (5, CANDIDATES[len(faults)])
    assert [trial.value for trial in trials] == [None] * len(faults) + [100] * (5 - len(faults))
    for reason, failure, trial in zip(faults.values(), row["failures"], trials[: len(faults)], strict=True):
        assert reason in failure
        assert reason in trial.user_attrs["reason"]
    # A wrong result spoils no process. Each other fault at run time spoils one.
    spoilt = len(faults.keys() - {"wrong", "compiler crash"})
    assert len({line["process"] for line in rig.ran()}) == 1 + spoilt


@pytest.mark.parametrize(
    ("sent", "status"), [(signal.SIGKILL, -9), pytest.param(signal.SIGINT, 130, marks=pytest.mark.slow)]
)
@pytest.mark.long
@pytest.mark.cuda
def test_a_killed_run_leaves_no_process_and_resumes_at_the_trial_in_flight(sent, status, rig, cache):
    process = rig.start("--trials", 6, faults={3: "hang"})
    wait_until(lambda: rig.log.read_text().count("\n") == 4)
    process.send_signal(sent)
    errors = process.communicate(timeout=60)[1]
    assert (process.returncode, "Traceback" in errors) == (status, False)
    wait_until(lambda: has_ended(rig.ran()[0]["process"]))

    (row,) = json.loads(rig.run("--trials", 6))
    assert [line["candidate"] for line in rig.ran()[:7]] == CANDIDATES[:4] + CANDIDATES[3:6]
    assert (row["trials"], row["failures"], [entry.trials for entry in Store(cache).entries()]) == (
        3,
        [],
        [6],
    )
    assert [trial.user_attrs.get("reason") for trial in trials_in(row["study"])][3] == "interrupted"


@pytest.mark.slow
@pytest.mark.cuda
def test_two_ranks_under_torchrun_tune_each_problem_exactly_once(rig, cache):
    lengths = [20, 40, 80, 160, 320]
    rig.layers.write_text(json.dumps([LAYER | {"input": [2, 32, length]} for length in lengths * 2]))
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--rdzv-backend", "c10d"]
    output = rig.run("--trials", 1, launcher=[*torchrun, "--rdzv-endpoint", "127.0.0.1:0"])
    first, second = json.loads("[" + output.replace("]\n[", "],[") + "]")
    assert sorted(row["name"] for row in first + second) == sorted(f"layer{n}" for n in range(1, 11))
    assert sum(row["trials"] for row in first + second) == len(Store(cache).entries()) == 5
    # One trial and one final each, on the GPU of the rank that it fell to.
    ran = sorted((line["length"], line["gpu"]) for line in rig.ran())
    assert ran == sorted([(320, 0), (160, 1), (80, 0), (40, 1), (20, 0)] * 2)


RANKS = """
import os, sys, time
from pathlib import Path
from tconv.cli import output, ranks

rank, folder = int(os.environ["RANK"]), Path(sys.argv[1])
with ranks.failing_last(rank, 2, float("inf")):  # An earlier command must not count for the next.
    pass
with ranks.failing_last(rank, 2, float("inf")), output.plain_errors():
    if rank == 0:
        (folder / "failed").touch()
        raise OSError("no room")
    while not (folder / "failed").exists():
        time.sleep(0.05)
    time.sleep(3)  # Long enough for torchrun to kill this rank, if the other had exited.
    (folder / "worked").touch()
"""


@pytest.mark.slow
@pytest.mark.parametrize("rendezvous", ["c10d", "static"])
def test_a_failed_rank_exits_only_after_the_others_work(rendezvous, tmp_path):
    (script := tmp_path / "ranks.py").write_text(RANKS)
    with socket.create_server(("127.0.0.1", 0)) as free:
        endpoint = f"127.0.0.1:{free.getsockname()[1]}"
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        "2",
        "--local-addr",
        "127.0.0.1",
    ]
    command = [*torchrun, "--rdzv-backend", rendezvous, "--rdzv-endpoint", endpoint, script, tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=240)
    assert (done.returncode, (tmp_path / "worked").exists()) == (1, True), done.stderr
    assert "rank 0 of 2 has failed" in done.stderr


@pytest.mark.slow
@pytest.mark.cuda
def test_a_failed_pass_fails_the_torchrun_job_and_the_other_ranks_entries_are_stored(rig, cache):
    heavy = {"input": [2, 4, 4096], "weight": [4, 1, 3], "groups": 4, "passes": ["forward"]}
    rig.layers.write_text(json.dumps([heavy, LAYER]))
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--rdzv-backend", "c10d"]
    launcher = [*torchrun, "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    process = rig.start("--trials", 1, faults={0: "wrong"}, launcher=launcher)
    output, errors = process.communicate(timeout=240)
    assert (process.returncode, output.count('"name"')) == (1, 2), errors
    assert "layer2 forward: none of 1 configs works" in errors
    assert [entry.key.identity.groups for entry in Store(cache).entries() if entry.family] == [4]


WRITERS = """
import multiprocessing, sys, warnings
from pathlib import Path
from tconv.cache.store import Store

warnings.simplefilter("error")  # A reader that met half a file would warn.
model = Store(Path("tests/data/exported_v1.json")).entries()[0]

def write(writer):
    store = Store(Path(sys.argv[1]))
    barrier.wait()
    for number in range(1, 16):
        for length in (writer + 1, 1000):  # One entry of its own, and one that all write.
            key = model.key._replace(bucket=model.key.bucket._replace(length=length))
            key = key._replace(identity=key.identity._replace(groups=number))
            store.put(model._replace(key=key, trials=writer))
            assert store.exact(model.device, key)

context = multiprocessing.get_context("fork")
barrier = context.Barrier(8)
with warnings.catch_warnings():
    warnings.filterwarnings("ignore", category=DeprecationWarning)  # About forking with threads.
    processes = [context.Process(target=write, args=[writer]) for writer in range(8)]
    for process in processes:
        process.start()
for process in processes:
    process.join()
sys.exit(any(process.exitcode for process in processes))
"""


def test_8_concurrent_writers_lose_no_entry(cache):
    subprocess.run([sys.executable, "-c", WRITERS, cache], cwd=ROOT, check=True)
    found = {(entry.key.identity.groups, entry.key.bucket.length) for entry in Store(cache).entries()}
    assert found == {(number, length) for number in range(1, 16) for length in (*range(1, 9), 1000)}
    assert all(read_entry(path) for path in cache.rglob("*") if path.is_file())


@pytest.mark.cuda
def test_training_goes_on_past_bad_entries_and_an_unwritable_folder(simulator, tmp_path, monkeypatch):
    x, w = torch.randn(2, 8, 16, device="cuda"), torch.randn(8, 1, 3, device="cuda")
    races, final = [], Race.final
    monkeypatch.setattr(Race, "final", lambda race, *rest: races.append(race) or final(race, *rest))
    plant_kernel_times(monkeypatch)

    def train(cache):
        """The number of warnings and of races in a few steps."""
        races.clear()
        with tconv.options(cache=cache), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for batch in (2, 2, 1):
                torch.testing.assert_close(
                    *(library.conv1d(x[:batch], w, groups=8) for library in (tconv, torch))
                )
        return len(caught), len(races)

    assert train(tmp_path / "model") == (0, 1)
    (model,) = (tmp_path / "model").rglob("*.json")
    text = model.read_text()
    newer = json.dumps(json.loads(text) | {"version": 99})
    for name, bad in {"torn": text[:99], "foreign": "[1]", "newer": newer}.items():
        path = tmp_path / name / model.relative_to(tmp_path / "model")
        path.parent.mkdir(parents=True)
        path.write_text(bad)
        assert train(tmp_path / name) == (1, 1)
        assert path.read_text() == bad

    with tempfile.TemporaryDirectory() as locked:
        Path(locked).chmod(0o555)
        user = os.geteuid()
        os.seteuid(user or 65534)  # Root may write anywhere.
        try:
            assert train(locked) == (1, 1)
        finally:
            os.seteuid(user)
        assert not any(Path(locked).iterdir())


def test_tasks_run_side_by_side(tmp_path):
    """Each end of a named pipe opens only while the other is being opened."""
    os.mkfifo(path := tmp_path / "pipe")
    pool = workers.Pool(2)
    try:
        results = dict(pool.map(os.open, [(path, os.O_RDONLY), (path, os.O_WRONLY)], seconds=60))
    finally:
        pool.close()
    assert [type(results[position]) for position in range(2)] == [int, int]


def test_a_worker_that_cannot_start_is_an_error_and_no_candidates_fault(monkeypatch):
    monkeypatch.setattr(workers, "_PROGRAM", "import not_installed")
    with pytest.raises(TconvError, match=r"did not start: .*No module named 'not_installed'"):
        workers.Pool(1).call(int, seconds=1)
