import pytest

from tconv.launch.plan import Plan


@pytest.fixture
def wrong_kernels(monkeypatch):
    """Every plan gets one element wrong."""
    run = Plan.__call__

    def wrong(plan, *operands, **named):
        results = run(plan, *operands, **named)
        results[0][(0,) * results[0].dim()] += 0.5
        return results

    return lambda: monkeypatch.setattr(Plan, "__call__", wrong)
