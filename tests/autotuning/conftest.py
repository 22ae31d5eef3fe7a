import pytest

from tests.autotuning.rig import Rig
from tests.fake_gpu import FakeGpu


@pytest.fixture
def rig(monkeypatch):
    return Rig(FakeGpu(monkeypatch), monkeypatch)
