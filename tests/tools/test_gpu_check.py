import itertools
import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from tconv.cache.store import Store
from tconv.hardware import gpu
from tconv.ops.conv.layer import PASSES
from tconv.workloads import workload
from tests import commands
from tests.rigged import plant_estimates, plant_kernel_times
from tools.gpu_check import estimates
from tools.gpu_check import pieces as gpu_check
from tools.gpu_check import steps as gpu_steps
from tools.gpu_check.steps import Machine, Step

LAYER = {
    "name": "a",
    "input": [2, 8, 16],
    "weight": [8, 1, 3],
    "groups": 8,
    "passes": ["forward", "input_grad"],
}
H100 = Machine("cuda", cores=16, gpu_bytes=78 * 2**30)
STEPS = [
    "each family",
    "benchmark",
    "tuning",
    "estimates",
    "race and graph capture",
    "the model's kernels",
    "the model's step",
    "the host's cost",
    "a package",
    "mobilenet_v2, compiled",
    "efficientnet_b0, compiled",
    "other kernel tests",
    "64-bit offsets",
    "adopted kernels",
]


def report_in(folder):
    return json.loads((folder / "run.json").read_text())


@pytest.fixture
def small_run(simulator, inline_workers, monkeypatch, tmp_path):
    """Runs each step's real command in this process, on one small layer, and not as a rehearsal."""
    layers = tmp_path / "layers.json"
    layers.write_text(json.dumps([LAYER]))
    monkeypatch.setattr(gpu_steps, "REAL_LAYERS", layers)
    monkeypatch.setattr(gpu_steps, "MODEL_LAYERS", layers)
    monkeypatch.setattr(workload, "BUILT_IN", layers)
    monkeypatch.setattr(gpu_steps, "one_of_each_class", lambda: [LAYER])
    monkeypatch.setattr(gpu_steps, "QUICK_TRIALS", 3)
    monkeypatch.setattr(gpu_steps, "FULL_TRIALS", 3)
    monkeypatch.setattr("tconv.bench.report.can_plot", lambda: False)
    monkeypatch.setattr(gpu_check, "is_simulated", lambda name: False)
    plant_kernel_times(monkeypatch)
    plant_estimates(monkeypatch)

    def in_process(arguments, variables, output, log, seconds):
        _, module, *rest = arguments
        if module == "tconv":
            result = commands.tconv(*rest)
            output.write(result.stdout)
            log.write(result.stderr)
        elif module == "tools.gpu_check.estimates":
            output.write(json.dumps(list(estimates.rows(*rest))))
        else:
            output.write(f"{gpu_check.ROOT}/tests/a.py and {sys.prefix}/b.py\n3 passed\n")
        return 0

    monkeypatch.setattr(gpu_check, "run_process", in_process)


def test_every_step_ends_within_8_minutes_even_if_all_hang(tmp_path):
    for steps in (
        *gpu_steps.quick_phases(H100, tmp_path, tmp_path, gpu_steps.full_sizes()),
        *gpu_steps.full_phases(tmp_path),
    ):
        ends = [0, *(step.ends_by for step in steps)]
        assert all(later - earlier > gpu_check.GRACE_SECONDS for earlier, later in itertools.pairwise(ends))
        assert ends[-1] + gpu_check.GRACE_SECONDS <= 8 * 60 - 15


def test_no_command_reads_the_callers_cache(tmp_path):
    phases = gpu_steps.quick_phases(H100, tmp_path, tmp_path, gpu_steps.full_sizes())
    lines = [step.arguments(60) for steps in (*phases, *gpu_steps.full_phases(tmp_path)) for step in steps]
    assert {line[line.index("--cache") + 1] for line in lines if line[1] == "tconv"} == {tmp_path / "cache"}


def test_a_benchmark_that_is_cut_short_has_each_class():
    layers = [workload.parse_layer(record) for record in gpu_steps.one_of_each_class()]
    classes = {layer.category for layer in workload.read(gpu_steps.REAL_LAYERS)}
    rows = [(layer.category, layer.input.strides[1] == 1, *layer.passes) for layer in layers]
    assert sorted(rows) == sorted(itertools.product(classes, (False, True), PASSES))
    assert {row[0] for row in rows[: len(classes)]} == classes
    assert len({row[:2] for row in rows[: 2 * len(classes)]}) == 2 * len(classes)


@pytest.mark.parametrize(("gibibytes", "workers"), [(78, [14, 1, 14, 8]), (15, [7, 1, 7, 1]), (1, [1] * 4)])
def test_the_test_workers_fit_the_gpus_memory(gibibytes, workers, tmp_path):
    phases = gpu_steps.quick_phases(
        H100._replace(gpu_bytes=gibibytes * 2**30), tmp_path, tmp_path, gpu_steps.full_sizes()
    )
    lines = [step.arguments(60) for steps in phases for step in steps]
    assert [line[line.index("-n") + 1] for line in lines if "pytest" in line] == workers


@pytest.mark.cuda
def test_the_full_run_stops_at_the_phase_that_lacks_a_package(small_run, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "colorlog", None)
    assert gpu_check.main(tmp_path, everything=True) == 0
    with pytest.raises(SystemExit, match="tuning needs colorlog; estimates needs colorlog"):
        gpu_check.main(tmp_path, everything=True)
    assert report_in(tmp_path)["phase"] == 1


@pytest.mark.cuda
def test_the_steps_leave_a_folder_that_is_fit_for_results(small_run, tmp_path):
    (folder := tmp_path / "out").mkdir()
    (folder / "notes").touch()
    for phase in (1, 2, 3, 4, 5, 6, 6):
        assert gpu_check.main(folder) == 0
        assert report_in(folder)["phase"] == phase
    steps = report_in(folder)["steps"]
    assert [step["name"] for step in steps] == STEPS
    names = sorted(path.name for path in folder.iterdir())
    assert names == ["README.md", "bench.json", "bench.md", "log.txt", "notes", "run.json", "tuned.json"]
    text = "".join(path.read_text() for path in folder.iterdir())
    assert not any(str(path) in text for path in (tmp_path, gpu_check.ROOT, Path(sys.prefix)))
    assert len(Store(folder / "tuned.json").entries()) == 2
    for row in steps[STEPS.index("estimates")]["estimates"]:
        assert [(trial["measured_us"], trial["bound_us"]) for trial in row["trials"]] == [(100, 1)] * 3
    readme = (folder / "README.md").read_text()
    assert "Simulated H100" in readme.splitlines()[0]
    assert "| a | input_grad | 3 | 100.00 | 100.00 | 100.00 | 1.00 |" in readme
    assert "| 3 passed |" in readme
    assert re.match(
        r"The [1-9]\d* kernels of 2 passes", steps[STEPS.index("the model's kernels")]["last_line"]
    )
    assert "Missing" not in readme
    assert readme.count("| 3 | 100.00 | 1000.00 |") == 2
    with pytest.raises(SystemExit, match="Give another"):
        gpu_check.main(folder, everything=True)


@pytest.mark.cuda
def test_the_full_run_goes_on_from_its_folder_alone(small_run, tmp_path, monkeypatch):
    folder, phases = tmp_path / "out", []
    for is_short in (True, False, True, False, False, False):
        with monkeypatch.context() as patch:
            if is_short:
                patch.setattr(gpu_steps, "budget", lambda seconds: 0.0001)
            assert gpu_check.main(folder, everything=True) == 0
        if len(phases) == 3:  # The last piece runs on a machine that got only the folder's files.
            shutil.rmtree(folder / "cache")
        phases.append(report_in(folder)["phase"])
    assert phases == [0, 1, 1, 2, 3, 3]
    assert (folder / "README.md").read_text().count("| 3 | 100.00 | 100.00 | 100.00 | 1.00 |") == 2
    assert not (folder / "cache").exists()
    assert [row["entrant"] for row in json.loads((folder / "bench.json").read_text())["rows"]] == [
        "tuned"
    ] * 3
    (folder / "run.json").write_text(json.dumps(report_in(folder) | {"device": "Another"}))
    with pytest.raises(SystemExit, match="cannot resume"):
        gpu_check.main(folder, everything=True)


@pytest.mark.cuda
def test_a_step_that_fails_or_hangs_does_not_stop_the_next(simulator, monkeypatch, tmp_path):
    scripts = {
        "hangs": "import time\ntry: time.sleep(60)\nfinally: print('so far')",
        "fails": "exit(3)",
        "reads": f"print('fails' in open({str(tmp_path / 'README.md')!r}).read())",
    }
    steps = [
        Step(name, lambda seconds, script=script: ["-c", script], 2 if name == "hangs" else 60)
        for name, script in scripts.items()
    ]
    monkeypatch.setattr(gpu_steps, "quick_phases", lambda *arguments: [steps])
    assert gpu_check.main(tmp_path) == 1
    found = [(step["status"], step["last_line"]) for step in report_in(tmp_path)["steps"]]
    assert found == [("timed out", "so far"), (3, ""), (0, "True")]


def test_without_a_gpu_it_says_so(monkeypatch, tmp_path):
    monkeypatch.setattr(gpu, "current", lambda: None)
    with pytest.raises(SystemExit, match="needs a GPU"):
        gpu_check.main(tmp_path)
