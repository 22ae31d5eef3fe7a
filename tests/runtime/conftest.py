import pytest

from tests.runtime.support import Times


@pytest.fixture
def times(simulator, monkeypatch):
    return Times(monkeypatch)
