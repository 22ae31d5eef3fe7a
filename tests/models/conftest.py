import pytest
import torch

import tconv


@pytest.fixture(autouse=True)
def disabled_afterwards():
    yield
    tconv.disable()


@pytest.fixture
def enabled():
    tconv.enable()


@pytest.fixture
def exportable(cache):
    """torch.export reads cuDNN's TF32 switches in a way that fails unless they are all alike."""
    torch.backends.cudnn.conv.fp32_precision = "tf32"
