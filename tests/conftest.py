import pytest
import torch
from hypothesis import HealthCheck, settings

import tconv
from tconv.kernels.activation_gradient import GradientPlan
from tconv.kernels.plan import Plan
from tests.fake_gpu import FakeGpu, run_tasks_inline

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where kernel tests run: cpu (the interpreter) or cuda")


@pytest.fixture
def device(request):
    where = torch.device(request.config.getoption("--device"))
    return torch.empty(0, device=where).device


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Gives each test an empty cache, and so memos of its own, with a seed and with TF32 off."""
    for name in ("TCONV_BACKEND", "TCONV_ON_MISS", "TCONV_CACHE", "RANK", "WORLD_SIZE", "LOCAL_RANK"):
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


@pytest.fixture
def launched(monkeypatch):
    """Records every plan that runs, and has each start from outputs full of NaN."""
    plans, run = Launched(), Plan.__call__

    def recorded(plan, *operands, poison=True):
        result = run(plan, *operands, poison=True)
        plans.append(plan)
        return result

    monkeypatch.setattr(Plan, "__call__", recorded)
    return plans


@pytest.fixture
def differentiated(monkeypatch):
    """Records every run of the kernel for an activation's gradient."""
    plans, run = [], GradientPlan.__call__

    def recorded(plan, *operands, poison=True):
        plans.append(plan)
        return run(plan, *operands, poison=True)

    monkeypatch.setattr(GradientPlan, "__call__", recorded)
    return plans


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
