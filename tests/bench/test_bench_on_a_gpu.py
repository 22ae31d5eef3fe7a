"""`tconv bench` on the simulator, with times that the tests plant."""

import collections
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tconv import memos
from tconv.bench import files, measure, roofline
from tconv.cache.store import Store
from tconv.hardware import gpu
from tconv.ops import task_of
from tconv.ops.causal import benchmark as causal
from tconv.tuning import worker_calls
from tconv.tuning.entries import entry_for
from tconv.tuning.workers import Failure, Pool
from tconv.workloads import workload
from tests.commands import rows, tconv
from tests.rigged import after_each_plan, plant_times
from tests.tasks import all_candidates, default_candidate

pytestmark = pytest.mark.cuda

DEPTHWISE = {
    "name": "a",
    "class": "thin",
    "input": [2, 8, 16],
    "weight": [8, 1, 3],
    "groups": 8,
    "bias": True,
}
UP = {
    "name": "b",
    "class": "up",
    "op": "conv_transpose",
    "input": [2, 16, 6],
    "weight": [16, 16, 2],
    "stride": 2,
}
PASSES = ["forward", "input_grad", "weight_grad", "forward_backward"]
TIMES = {
    "default": gpu.Timing(200.0, 30.0),
    "tuned": gpu.Timing(100.0, 160.0),
    "torch": gpu.Timing(400.0, 20.0),
    "torch_other_layout": gpu.Timing(300.0, 500.0),
}


@pytest.fixture
def layers(tmp_path):
    def write(*records):
        (tmp_path / "layers.json").write_text(json.dumps(records))
        return tmp_path / "layers.json"

    return write


class Card:
    """The simulated GPU. A test sets what a contender takes, by its name. The roofline's calls have none."""

    def __init__(self, monkeypatch):
        self.info = gpu.describe(gpu.current())
        self.timing_of = lambda name: TIMES.get(name, gpu.Timing(8.0, 1.0))
        self.names = {}
        """Of the latest row's contenders, by their calls."""
        self._monkeypatch, right_contenders = monkeypatch, measure._right_contenders

        def noted(*arguments):
            contenders = right_contenders(*arguments)
            self.names = {contender.call: contender.name for contender in contenders}
            return contenders

        monkeypatch.setattr(measure, "_right_contenders", noted)
        plant_times(monkeypatch, lambda call: self.timing_of(self.names.get(call)))

    def plant_peaks(self, peak_of):
        self._monkeypatch.setattr(gpu, "peak_bytes", lambda device, call: peak_of(self.names[call], call))


@pytest.fixture
def card(simulator, inline_workers, monkeypatch):
    memos.forget()  # Default configs are run with one empty cache, whose plans would outlast a test.
    with torch.cuda.device(0):
        yield Card(monkeypatch)


def tune(record, passes, card, cache):
    """Stores a config other than the default for each pass, as having lost to torch."""
    chosen = {}
    for pass_name in passes:
        problem = workload.parse_layer(record).problem(pass_name)
        others = all_candidates(problem, card.info)
        chosen[pass_name] = next(
            candidate for candidate in others if candidate != default_candidate(problem, card.info)
        )
        entry = entry_for(task_of(problem), card.info, "measured", chosen[pass_name], 48)
        Store(cache).write(entry._replace(winner="torch"))
    return chosen


def test_the_kernels_that_are_timed_are_those_that_a_row_names(layers, card, cache, launched):
    tuned, ran = tune(DEPTHWISE, PASSES[:3], card, cache), []

    def peak(name, call):
        launched.clear()
        call()
        ran.append((name, [str(plan.candidate) for plan in launched]))
        return 2**20

    card.plant_peaks(peak)
    found = rows("bench", layers(DEPTHWISE))
    assert [row["pass"] for row in found] == PASSES
    for row in found:
        for name in ("torch", "default", "tuned", "torch_other_layout"):
            kernels = row["kernels"].get(name, {}).values()
            named = [
                " ".join([kernel["family"], *map("{0[0]}={0[1]}".format, kernel["config"].items())])
                for kernel in kernels
            ]
            assert ran.pop(0) == (name, named)
    assert [row["config"] for row in found[:3]] == [candidate.config for candidate in tuned.values()]
    assert list(found[3]["kernels"]["tuned"]) == PASSES[:3]


@pytest.mark.oldest
def test_each_clock_has_its_own_best_rival_and_the_roofline_is_the_measured_one(
    layers, card, cache, monkeypatch
):
    tune(DEPTHWISE, ["forward"], card, cache)
    card.plant_peaks(lambda name, call: len(name))
    head_starts, stopwatch = [], gpu.stopwatch
    monkeypatch.setattr(gpu, "stopwatch", lambda device, us: head_starts.append(us) or stopwatch(device, us))
    forward, gradient, _, both = rows("bench", layers(DEPTHWISE))
    assert (forward["entrant"], forward["rival"], forward["kind"]) == ("tuned", "torch_other_layout", "gpu")
    assert (forward["speedup"], forward["default_speedup"], forward["eager_speedup"]) == (3, 1.5, 400 / 160)
    assert (gradient["entrant"], gradient["speedup"], both["entrant"]) == ("default", 1.5, "default")
    assert forward["contenders"]["tuned"] == {
        "device_us": {"low": 100, "median": 100, "high": 100},
        "eager_us": {"low": 160, "median": 160, "high": 160},
        "host_us": 160,
        "rounds": 25,
        "peak_bytes": 5,
    }
    # The copy is of 4096 bytes, and the matmul of 16 cubed, in 8 us each.
    assert (forward["bytes_moved"], forward["multiply_adds"]) == (2 * (256 + 24 + 224), 224 * 3)
    assert forward["roofline_share"] == pytest.approx(672 / 512 / 100)
    assert both["floor_us"] == pytest.approx(3 * forward["floor_us"])
    assert head_starts[-1] >= 2 * 500


def test_the_roofline_leaves_the_matmuls_precision_as_it_was(card):
    matmul, seen = torch.backends.cuda.matmul, []
    card.timing_of = lambda name: seen.append(matmul.fp32_precision) or gpu.Timing(8.0, 1.0)
    before, rates = matmul.fp32_precision, dict.fromkeys(("float32", "tf32"), 16**3 / 8)
    assert roofline.measure(gpu.current(), rates) == (2 * 2**12 / 8, rates)
    assert (list(dict.fromkeys(seen))[-2:], matmul.fp32_precision) == (["ieee", "tf32"], before)


def test_a_causal_layer_is_timed_beside_the_package(layers, card, monkeypatch):
    def theirs(x, weight, bias, activation):
        return torch.nn.functional.silu(torch.conv1d(x, weight[:, None], bias, 1, 2, 1, 8)[..., :-2])

    monkeypatch.setattr("tconv.bench.report.can_plot", lambda: False)
    monkeypatch.setattr(causal, "packages_at", lambda device: {"causal_conv1d": theirs})
    path = layers(DEPTHWISE | {"padding": "causal", "activation": "silu", "passes": ["forward", "backward"]})
    found = rows("bench", path, "--out", path.parent / "run")
    assert [row["pass"] for row in found] == ["forward", "backward", "forward_backward"]
    assert all({"default", "causal", "causal_conv1d", "torch"} <= row["contenders"].keys() for row in found)
    assert found[1]["family"] == "depthwise_backward"
    assert (
        "| tconv.causal us | causal-conv1d us | torch us |" in (path.parent / "run" / "bench.md").read_text()
    )


def test_the_order_of_turns_varies_cudnn_searches_and_slow_calls_get_fewer_rounds(layers, card):
    order = []

    def time(name):
        if name:
            order.append((name, torch.backends.cudnn.benchmark))
        return gpu.Timing(1e6, 1.0)

    card.timing_of = time
    (row,) = rows("bench", layers(UP | {"passes": "forward"}))
    rounds = {tuple(order[start : start + 3]) for start in range(0, len(order), 3)}
    assert len(rounds) > 2
    assert all(
        set(turns) == {("torch", True), ("default", True), ("torch_other_layout", True)} for turns in rounds
    )
    assert (row["contenders"]["torch"]["rounds"], torch.backends.cudnn.benchmark) == (5, False)


@pytest.mark.skipif(not hasattr(torch.backends.cudnn, "depthwise_kernel"), reason="torch has no such switch")
def test_each_depthwise_kernel_of_torchs_is_tried_and_a_faster_one_is_the_rival(layers, card):
    times = {"auto": 400.0, "cudnn": 400.0, "native": 100.0}
    card.timing_of = lambda name: gpu.Timing(times[torch.backends.cudnn.depthwise_kernel], 1.0)
    thin, up = rows("bench", layers(*(record | {"passes": "input_grad"} for record in (DEPTHWISE, UP))))
    assert (thin["rival"], thin["speedup"], torch.backends.cudnn.depthwise_kernel) == (
        "torch_native",
        0.25,
        "auto",
    )
    assert set(thin["contenders"]) - set(up["contenders"]) == {"torch_native", "torch_other_layout_native"}


@pytest.mark.oldest
@pytest.mark.parametrize("tf32", [False, True])
def test_inductor_can_read_the_older_tf32_switch_while_a_row_is_timed(tf32, layers, card):
    seen, cudnn = set(), torch.backends.cudnn

    def time(name):
        if name:
            seen.add((cudnn.allow_tf32, cudnn.conv.fp32_precision == "tf32"))
        return gpu.Timing(1.0, 1.0)

    card.timing_of, cudnn.allow_tf32 = time, not tf32
    rows("bench", layers(UP | {"passes": "forward", "dtype": "float32", "tf32": tf32}))
    assert (seen, cudnn.allow_tf32) == ({(tf32, tf32)}, not tf32)


def test_the_means_keep_the_losses(layers, card):
    speeds = collections.defaultdict(iter([75.0, 1200.0, 150.0]).__next__)

    def time(name):
        return gpu.Timing(speeds[tuple(card.names)] if name == "default" else 300.0, 1.0)

    card.timing_of = time
    records = [record | {"passes": "forward"} for record in (DEPTHWISE, DEPTHWISE, UP)]
    lines = [line.split() for line in tconv("bench", layers(*records)).stdout.splitlines()]
    means = {line[0]: line[2:7] for line in lines if line[:1] in (["thin"], ["up"], ["all"])}
    assert means == {
        "thin": ["2", "1", "0", "1.00", "0.25"],
        "up": ["1", "0", "0", "2.00", "2.00"],
        "all": ["3", "1", "0", f"{2 ** (1 / 3):.2f}", "0.25"],
    }
    assert lines[0][-2:] == ["Simulated", "H100"]
    assert "only a default config" in " ".join(map(" ".join, lines))


def test_a_kernel_with_one_wrong_value_is_never_timed(layers, card, tmp_path, monkeypatch):
    def spoil(plan, result):
        if plan.problem.kind == "wgrad":
            result[0, 0, 0] += 0.1

    after_each_plan(monkeypatch, spoil)
    monkeypatch.setattr("tconv.bench.report.can_plot", lambda: False)
    result = tconv("bench", layers(DEPTHWISE | {"stride": 2}), "--json", "--out", tmp_path / "out", status=1)
    found = json.loads(result.stdout)
    assert [row["speedup"] for row in found] == [1.5, 1.5, None, None]
    assert all("default" not in row["contenders"] and row["torch_us"] for row in found[2:])
    assert "a weight_grad, default: weight_grad by " in result.stderr
    assert "1 of 24 values differ" in (tmp_path / "out" / "bench.md").read_text()


def test_a_whole_call_that_disagrees_with_torch_is_never_timed(layers, card, monkeypatch):
    def spoil(plan, result):
        if plan._allocate is torch.Tensor.new_empty_strided:  # The kernel's own check has guards.
            result.fill_(math.nan)

    after_each_plan(monkeypatch, spoil)
    (row,) = rows("bench", layers(DEPTHWISE | {"passes": "weight_grad"}), status=1)
    assert list(row["contenders"]) == ["torch", "torch_other_layout"]
    assert "nan from torch's" in row["failures"]["default"]


def test_a_crash_costs_one_row_and_kernels_are_compiled_before_any_is_timed(layers, card, monkeypatch):
    call, compiled = Pool.call, []

    def crash(pool, function, *arguments, seconds):
        if getattr(arguments[0], "pass_name", None) == "input_grad":
            assert (seconds, len(compiled)) == (90, 4)
            return Failure("its process died (Segmentation fault)")
        return call(pool, function, *arguments, seconds=seconds)

    monkeypatch.setattr(Pool, "call", crash)
    monkeypatch.setattr(worker_calls, "spill_bytes", lambda *task: compiled.append(task))
    monkeypatch.setattr("os.sched_getaffinity", lambda process: {0, 1})
    found = rows("bench", layers(DEPTHWISE), "--timeout", "90s", status=1)
    assert [row["speedup"] for row in found] == [1.5, None, 1.5, 1.5]
    assert found[1]["failures"] == {"all": "its process died (Segmentation fault)"}


def test_an_interrupted_run_keeps_its_rows_and_resumes(layers, card, tmp_path, monkeypatch):
    monkeypatch.setattr("tconv.bench.report.can_plot", lambda: False)
    command, file, measured = ("bench", layers(DEPTHWISE), "--out", tmp_path), tmp_path / "bench.json", []

    def peak(name, call):
        if name == "torch":
            measured.append(len(files.read(file).rows) if file.exists() else 0)
            if measured == [0, 1, 2]:
                raise KeyboardInterrupt
        return 0

    card.plant_peaks(peak)
    result = tconv(*command, status=130)
    assert "stopped after 2 of 4 rows; the same command resumes" in result.stderr
    assert "Unfinished: it has 2 of 4 rows" in (tmp_path / "bench.md").read_text()
    assert len(rows(*command, "--budget", "0.001s")) == 3
    assert [row["pass"] for row in rows(*command)] == PASSES
    assert measured == [0, 1, 2, 2, 3]
    assert files.read(file).environment["cuda"] == torch.version.cuda
    assert "Unfinished" not in (tmp_path / "bench.md").read_text()


@pytest.mark.parametrize("change", ["finished", "other layers", "newly tuned", "other GPU", "not a run"])
def test_a_run_that_cannot_be_resumed_is_kept_under_another_name(
    change, layers, card, tmp_path, cache, monkeypatch
):
    monkeypatch.setattr("tconv.bench.report.can_plot", lambda: False)
    record = DEPTHWISE | {"passes": PASSES[1:3]}
    command = ("bench", layers(record), "--out", tmp_path)
    rows(*command, *([] if change == "finished" else ["--budget", "0.001s"]))
    if change == "other layers":
        layers(record | {"bias": False})
    elif change == "newly tuned":
        tune(record, ["input_grad"], card, cache)
    elif change == "other GPU":
        monkeypatch.setattr(gpu, "describe", lambda device: card.info._replace(name="Another"))
    elif change == "not a run":
        (tmp_path / "bench.json").write_text("notes")
    earlier = (tmp_path / "bench.json").read_text()
    assert len(rows(*command, "--budget", "0.001s")) == 1
    assert (tmp_path / "bench-1.json").read_text() == earlier


@pytest.mark.parametrize(
    ("record", "activation"),
    [(DEPTHWISE, {"activation": "prelu"}), (UP, {"activation": "leaky_relu", "slope": 0.5})],
)
def test_an_activation_is_fused_into_our_kernel(record, activation, layers, card, launched):
    found = rows("bench", layers(record | activation | {"passes": ["forward", "weight_grad"]}))
    assert all(row["speedup"] == 1.5 for row in found)
    forward = [plan.problem for plan in launched if plan.problem.kind != "wgrad"]
    assert {problem.activation.name for problem in forward} == {activation["activation"]}


def test_a_gpu_is_picked_by_its_number(layers, card, simulator):
    rows("bench", layers(DEPTHWISE | {"passes": "forward"}), "--device", "cuda:1")
    assert {launch.device for launch in simulator.launches} == {1}
    assert "not among this machine's 2 GPUs" in tconv("bench", "--device", "cuda:2", status=2).stderr


def test_a_gpu_run_is_drawn_again_from_its_json(layers, card, cache, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    tune(DEPTHWISE, ["forward"], card, cache)
    odd = UP | {"name": "$x^{ | <b>\n漢", "passes": "forward", "output_layout": "channels_last"}
    first = rows(
        "bench", layers(DEPTHWISE | {"passes": "forward"}, odd), "--out", tmp_path / "first", status=1
    )
    assert "no call returns this output_layout" in first[1]["failures"]["default"]
    assert rows("bench", "--render", tmp_path / "first" / "bench.json", "--out", tmp_path / "again") == first
    for name in ("bench.md", "bench_speedup.png", "bench_roofline.png"):
        assert (tmp_path / "again" / name).read_bytes() == (tmp_path / "first" / name).read_bytes()
    page = (tmp_path / "again" / "bench.md").read_text()
    assert r"| \$x^{ \| \<b> 漢 | forward |" in page
    assert "![speedup](bench_speedup.png)" in page
    assert str(tmp_path) not in page + (tmp_path / "first" / "bench.json").read_text()

    from tconv.bench import plots

    monkeypatch.setattr(plots, "_MOST_LAYERS", 1)
    assert (
        "the first 1 of 2 layers"
        in plots.speedups(files.read(tmp_path / "first" / "bench.json")).get_suptitle()
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "reason"), [("crash", "Segmentation fault"), ("illegal access", "illegal memory")]
)
def test_a_real_worker_that_fails_is_replaced(fault, reason, layers, simulator, tmp_path):
    record = DEPTHWISE | {"passes": ["weight_grad", "input_grad"]}
    problem = workload.parse_layer(record).problem("weight_grad")
    candidate = default_candidate(problem, gpu.describe(gpu.current()))
    rig = {"RIG_LOG": str(tmp_path / "log"), "RIG_FAULTS": json.dumps({str(candidate): fault})}
    command = [sys.executable, "-m", "tests.rigged", "bench", layers(record), "--json"]
    done = subprocess.run(command, env=os.environ | rig, cwd=Path(__file__).parents[2], capture_output=True)
    failed, timed = json.loads(done.stdout)
    assert reason in failed["failures"]["all"]
    assert (timed["failures"], timed["tconv_us"], done.returncode) == ({}, 1000, 1)


def test_no_contender_pays_for_a_thread_that_another_is_spared(layers, card):
    switches = {}

    def noted(name):
        switches[name] = torch.autograd.is_multithreading_enabled()
        return gpu.Timing(100.0, 10.0)

    card.timing_of = noted
    tconv("bench", layers(UP | {"passes": ["input_grad"]}))
    del switches[None]
    assert switches == dict.fromkeys(["torch", "default", "torch_other_layout"], False)
