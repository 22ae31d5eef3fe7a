import pytest

from tests.user_kernel.rig import Rig
from tests.user_kernel.spy import Spy


@pytest.fixture
def rig(simulator, monkeypatch):
    return Rig(monkeypatch)


@pytest.fixture
def spy(monkeypatch):
    return Spy(monkeypatch)
