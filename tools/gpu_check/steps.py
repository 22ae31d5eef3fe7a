"""The steps of `make gpu-check` and `make gpu-check-all`: their commands, their order and their deadlines."""

import importlib.util
import json
import os
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from tconv.ops.conv.layer import PASSES
from tconv.workloads import workload

ROOT = Path(__file__).parents[2]
REAL_LAYERS = ROOT / "tuning" / "real_layers.json"
BEST_KNOWN = (
    "mobilenet_v2_c32_k3x3_s1_i112",
    "convnext_tiny_c96_k7x7_s1_i56",
    "mamba_130m_c1536_k4_s1_i2048",
    "x3d_m_c216_k3x3x3_s1_i14",
    "resnext50_32x4d_c128_k3x3_s1_i56",
    "resnext50_32x4d_c512_k3x3_s1_i14",
    "hifigan_v1_tc64_k4_s2_i4096",
    "unet2d_tc512_k2x2_s2_i32",
    "nnunet3d_tc64_k2x2x2_s2_i64",
    "centernet_dla34_tc64_k4x4_s2_i64",
)
"""One layer of each class."""

MODEL, COMPILED_MODELS = "mobilenet_v2", ("mobilenet_v2", "efficientnet_b0")
STEP: list[str | int] = ["--batch", 128, "--size", 224, "--layout", "channels_last"]
MODEL_LAYERS = ROOT / "tuning" / "workloads" / "mobilenet_v2.json"
"""What a step of MODEL runs."""

SECONDS = 450
"""When the last step is told to stop. Its grace and the check's start bring that to under 8 minutes."""
QUICK_TRIALS, FULL_TRIALS = 8, 24
# From a command's --budget to its end: its start, the work in flight, and its report.
WIND_DOWN_SECONDS = 25

EACH_FAMILY = "test_each_family_both_interprets_and_compiles"
FAR_OFFSETS = "test_offsets_past_32_bits"
CONTRACT, GPU_ONLY = "tests/kernels/test_contract.py", "tests/hardware/test_gpu.py"
MOST_WORKERS = 14
# A test worker's share of the GPU, with its context. A test of far offsets spans 4 GiB with one tensor.
WORKER_BYTES, FAR_WORKER_BYTES = 2 * 2**30, 9 * 2**30

FOR_TESTS, FOR_SEARCHES = ("pytest", "xdist", "hypothesis"), ("optuna", "colorlog")

Argument = str | float | Path
"""A word of a command line."""


class Step(NamedTuple):
    name: str
    arguments: Callable[[float], list[Argument]]
    """Python's, given the seconds that the step has."""
    ends_by: float
    """In seconds from the run's start, so that a quick step leaves its time to the next."""
    needs: tuple[str, ...] = ()
    """The packages without which it is skipped."""
    wants: tuple[str, ...] = ()
    """The packages without which it skips some of its tests."""
    variables: tuple[tuple[str, str], ...] = ()
    is_quoted: bool = False
    """Whether its output is a result, and so goes into the README."""


class Sizes(NamedTuple):
    """How much the steps of the quick check do."""

    benchmark: list[dict[str, object]]
    model: list[str | int]
    """The arguments of examples/time_models.py, after a model's name."""
    compiled: Mapping[str, list[str]]
    """The models that it also compiles, each with further arguments."""
    package: list[str | int]
    rounds: int
    """Of the host's cost."""
    tuned_layers: Path
    trials: int
    some_tests: Mapping[str, str]
    """For a step that runs only some of its tests, pytest's -k."""
    adoption: list[str | int]
    """The arguments of tools.gpu_check.adoption."""
    patience: int
    """The factor on every time limit."""


def full_sizes() -> Sizes:
    layer = "one_kernel" if absent(["fla", "einops"]) else "gated_delta_rule"
    whole: dict[str, list[str]] = {name: [] for name in COMPILED_MODELS}
    return Sizes(one_of_each_class(), STEP, whole, [], 100, workload.BUILT_IN, QUICK_TRIALS, {}, [layer], 1)


class Machine(NamedTuple):
    device: str
    cores: int
    gpu_bytes: int

    @classmethod
    def of(cls, device: torch.device) -> "Machine":
        return cls(device.type, len(os.sched_getaffinity(0)), torch.cuda.mem_get_info(device)[0])

    def workers(self, bytes_each: int) -> int:
        return max(min(self.cores, MOST_WORKERS, self.gpu_bytes // bytes_each), 1)


def absent(packages: Iterable[str]) -> list[str]:
    return [name for name in packages if importlib.util.find_spec(name) is None]


def lacks(steps: Iterable[Step]) -> str | None:
    """One line on which step lacks what, or None."""
    parts = [
        f"{step.name} {effect} {', '.join(missing)}"
        for step in steps
        for effect, packages in (("needs", step.needs), ("skips some without", step.wants))
        if (missing := absent(packages))
    ]
    return f"Missing packages: {'; '.join(parts)}." if parts else None


def budget(seconds: float) -> int:
    return max(round(seconds - WIND_DOWN_SECONDS), 1)


def pytest_step(name: str, ends_by: float, machine: Machine, workers: int, *selection: str) -> Step:
    arguments: list[Argument] = ["-m", "pytest", "-q", "--no-header", "--tb=short"]
    arguments += ["--continue-on-collection-errors"]
    arguments += ["-p", "no:cacheprovider", "-p", "tools.gpu_check.guard", "-p", "tools.gpu_check.order"]
    arguments += [f"--device={machine.device}", "-n", workers, "--maxschedchunk=1"]
    arguments += ["-m", "kernel and not (long or slow)", *selection]
    return Step(name, lambda seconds: arguments, ends_by, FOR_TESTS)


def tconv_step(name: str, ends_by: float, *arguments: Argument) -> Step:
    def with_budget(seconds: float) -> list[Argument]:
        return ["-m", "tconv", *arguments, "--json", "--budget", budget(seconds)]

    return Step(name, with_budget, ends_by, FOR_SEARCHES if arguments[0] == "tune" else ())


def module_step(name: str, ends_by: float, *arguments: Argument) -> Step:
    return Step(name, lambda seconds: ["-m", *arguments], ends_by)


def estimates_step(ends_by: float, layers: Path, cache: Path) -> Step:
    arguments = ("tools.gpu_check.estimates", layers, cache, time.time())
    return module_step("estimates", ends_by, *arguments)._replace(needs=FOR_SEARCHES)


def quick_phases(machine: Machine, folder: Path, scratch: Path, sizes: Sizes) -> list[list[Step]]:
    """In order of value. Each is one piece. Python may need 20 seconds to start a step."""
    cache, layers = folder / "cache", scratch / "one_of_each_class.json"
    layers.write_text(json.dumps(sizes.benchmark))
    workers, far_workers = machine.workers(WORKER_BYTES), machine.workers(FAR_WORKER_BYTES)

    def tests(name: str, ends_by: float, workers: int, *paths: str, among: str = "") -> Step:
        conditions = " and ".join(
            f"({condition})" for condition in (among, sizes.some_tests.get(name)) if condition
        )
        return pytest_step(name, ends_by, machine, workers, "-k", conditions, *paths)

    def model(name: str, ends_by: float, which: str, *more: Argument) -> Step:
        step = module_step(
            name, ends_by, "examples.time_models", which, *sizes.model, "--device", machine.device, *more
        )
        return step._replace(needs=("torchvision",), variables=(("TCONV_CACHE", str(cache)),), is_quoted=True)

    def adoption(seconds: float) -> list[Argument]:
        return ["-m", "tools.gpu_check.adoption", *sizes.adoption, "--seconds", round(seconds)]

    bench: list[Argument] = ["bench", layers, "--cache", cache, "--out", folder]
    tune: list[Argument] = ["tune", sizes.tuned_layers, "--trials", sizes.trials, "--cache", cache]
    others = f"not ({EACH_FAMILY} or {FAR_OFFSETS})"
    host = module_step("the host's cost", 180, "tools.gpu_check.host_cost", "--rounds", sizes.rounds)
    package = module_step("a package", SECONDS, "tools.gpu_check.package", *sizes.package)
    phases = [
        [
            tests("each family", 90, workers, f"{CONTRACT}::{EACH_FAMILY}"),
            tconv_step("benchmark", 290, *bench, "--timeout", 45 * sizes.patience),
            tconv_step("tuning", 355, *tune, "--timeout", 30 * sizes.patience),
            estimates_step(380, sizes.tuned_layers, cache),
            # These tests time things, so they have the GPU to themselves.
            tests("race and graph capture", SECONDS, 1, GPU_ONLY),
        ],
        [
            module_step("the model's kernels", 70, "tconv", "compile", MODEL_LAYERS, "--cache", cache),
            model("the model's step", 130, MODEL),
            host._replace(is_quoted=True),
            package._replace(needs=("timm", "matplotlib"), variables=(("TCONV_CACHE", str(cache)),)),
        ],
        *(
            [model(f"{name}, compiled", SECONDS, name, "--compile", *more)]
            for name, more in sizes.compiled.items()
        ),
        [
            tests("other kernel tests", 380, workers, *files_with_kernel_tests(), among=others)._replace(
                wants=("expecttest", *FOR_SEARCHES)
            ),
            tests("64-bit offsets", SECONDS, far_workers, f"{CONTRACT}::{FAR_OFFSETS}"),
        ],
        [Step("adopted kernels", adoption, SECONDS, FOR_SEARCHES, is_quoted=True)],
    ]
    return [[step._replace(ends_by=step.ends_by * sizes.patience) for step in steps] for steps in phases]


def full_phases(folder: Path) -> list[list[Step]]:
    """The steps of each phase. A piece runs one phase, which is repeated until its first step is done."""
    cache = folder / "cache"
    bench: list[Argument] = ["bench", REAL_LAYERS, "--cache", cache, "--out", folder, "--timeout", "3m"]
    tune: list[Argument] = ["tune", REAL_LAYERS, "--trials", FULL_TRIALS, "--cache", cache]
    return [
        [tconv_step("benchmark of the default configs", SECONDS, *bench)],
        [tconv_step("tuning", SECONDS - 30, *tune), estimates_step(SECONDS, REAL_LAYERS, cache)],
        [tconv_step("benchmark of the tuned configs", SECONDS, *bench)],
    ]


def files_with_kernel_tests() -> list[str]:
    """Those beside GPU_ONLY. The other files may import packages that a machine with a GPU lacks."""
    paths = (path for path in (ROOT / "tests").rglob("test_*.py") if "mark.kernel" in path.read_text())
    return sorted({str(path.relative_to(ROOT)) for path in paths} - {GPU_ONLY})


def one_of_each_class() -> list[dict[str, object]]:
    """A record for each row, in rounds of one pass and layout that each go through all the classes."""
    records = [record for record in json.loads(REAL_LAYERS.read_text()) if record["name"] in BEST_KNOWN]
    return [
        record | {"name": f"{record['name']}.{layout}", "layout": layout, "passes": [pass_name]}
        for pass_name in PASSES
        for layout in ("channels_last", "contiguous")
        for record in records
    ]
