import pytest

from tests.fake_gpu import FakeGpu
from tests.user_kernel.rig import Rig
from tests.user_kernel.spy import Spy


@pytest.fixture
def rig(monkeypatch):
    return Rig(FakeGpu(monkeypatch), monkeypatch)


@pytest.fixture
def spy(monkeypatch):
    return Spy(monkeypatch)
