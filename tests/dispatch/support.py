"""Times for the races of a test on `cuda` tensors, where it needs one pass to win and another to lose."""

from tconv.launch.plan import Plan
from tconv.tuning.task import Task
from tconv.tuning.timing import Quartiles


def plant_times(monkeypatch, kernel_us=lambda problem: 100.0):
    """torch takes 1000 us. A race still compiles and checks. Returns the growing list of timed problems."""
    timed = []

    def time(task, calls, device, rounds):
        timed.append(task.problem)
        are_plans = (isinstance(getattr(call, "func", None), Plan) for call in calls)
        return [
            Quartiles(*[float(kernel_us(task.problem)) if is_plan else 1000.0] * 3) for is_plan in are_plans
        ]

    monkeypatch.setattr(Task, "time", time)
    return timed


def plant_losses(monkeypatch, kinds=("fprop", "dgrad", "wgrad", "backward")):
    """torch wins these passes, and kernels win the rest."""
    return plant_times(monkeypatch, lambda problem: 1e6 if problem.kind in kinds else 1)
