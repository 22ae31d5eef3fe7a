import pytest

import tconv


@pytest.fixture(autouse=True)
def disabled_afterwards():
    yield
    tconv.disable()


@pytest.fixture
def enabled():
    tconv.enable()
