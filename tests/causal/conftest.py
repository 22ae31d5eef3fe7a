import pytest

import tconv


@pytest.fixture(autouse=True)
def uninstalled():
    yield
    tconv.causal.uninstall()
