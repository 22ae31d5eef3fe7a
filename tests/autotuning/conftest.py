import pytest

from tests.autotuning.rig import Rig
from tests.autotuning.spy import Spy
from tests.fake_gpu import FakeGpu


@pytest.fixture
def rig(monkeypatch):
    return Rig(FakeGpu(monkeypatch), monkeypatch)


@pytest.fixture
def spy(monkeypatch):
    return Spy(monkeypatch)
