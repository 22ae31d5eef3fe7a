import contextlib

import pytest
import torch
from hypothesis import HealthCheck, settings

import tconv
from tconv.launch.plan import Plan
from tconv.ops.conv.problem import ActivationGradient
from tests.fake_gpu import FakeGpu, run_tasks_inline
from tools import checkout

pytest_plugins = ["tests.devices"]

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")
torch.set_num_threads(1)
checkout.declare_backend()


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Gives each test an empty cache, and so memos of its own, with a seed and with TF32 off."""
    ours = [f"TCONV_{name.upper()}" for name in tconv.settings.Options._fields]
    for name in (*ours, "RANK", "WORLD_SIZE", "LOCAL_RANK", "COLUMNS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.setattr(tconv.settings, "_process", None)
    torch.backends.cudnn.allow_tf32 = False
    torch.manual_seed(0)
    return tmp_path / "xdg" / "tconv"


class Launched(list):
    """The plans that ran, in order."""

    @property
    def kinds(self):
        return [plan.problem.kind for plan in self]

    @property
    def kernels(self):
        """The Triton function that each plan launched first."""
        return [plan.launches[0].kernel.__name__ for plan in self]


@contextlib.contextmanager
def each_launch_among(ptx_runs, plan):
    """Where kernels are to run as PTX, the interpreter cannot pass in its place."""
    before = len(ptx_runs or ())
    yield
    if ptx_runs is not None:
        ran = [run.kernel.name for run in ptx_runs[before:]]
        assert ran == [launch.kernel.__name__ for launch in plan.launches]


def record_plans(monkeypatch, ptx_runs, plans, of_activations):
    run = Plan.__call__

    def recorded(plan, *operands, **named):
        if isinstance(plan.problem, ActivationGradient) != of_activations:
            return run(plan, *operands, **named)
        with each_launch_among(ptx_runs, plan):
            results = run(plan, *operands, **named | {"poison": True})
        plans.append(plan)
        return results

    monkeypatch.setattr(Plan, "__call__", recorded)
    return plans


@pytest.fixture
def launched(monkeypatch, ptx_runs):
    """Records every plan of a pass that runs, and has each start from outputs full of NaN."""
    return record_plans(monkeypatch, ptx_runs, Launched(), of_activations=False)


@pytest.fixture
def differentiated(monkeypatch, ptx_runs):
    """The same for the kernel of an activation's gradient."""
    return record_plans(monkeypatch, ptx_runs, [], of_activations=True)


@pytest.fixture
def triton_backend():
    with tconv.options(backend="triton"):
        yield


@pytest.fixture
def inline_workers(monkeypatch):
    run_tasks_inline(monkeypatch)


@pytest.fixture
def fake_gpu(monkeypatch, inline_workers):
    return FakeGpu(monkeypatch)
