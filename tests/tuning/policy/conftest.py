import pytest

from tconv.kernels.plan import Plan


@pytest.fixture
def wrong_kernels(monkeypatch):
    """Every plan gets one element wrong."""
    run = Plan.__call__

    def wrong(plan, *operands, **named):
        result = run(plan, *operands, **named)
        result[(0,) * result.dim()] += 0.5
        return result

    return lambda: monkeypatch.setattr(Plan, "__call__", wrong)
