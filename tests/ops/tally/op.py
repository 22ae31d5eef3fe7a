"""The toy operator, its layer in workloads, and the function that a model calls."""

import dataclasses

from tconv import memos, settings
from tconv.runtime import fields, observers
from tconv.runtime.layer import Layer
from tconv.runtime.op import Op
from tconv.runtime.plan_cache import PlanCache
from tests.ops.tally.problem import Tally, TallyKey


@dataclasses.dataclass(frozen=True, kw_only=True)
class TallyLayer(Layer):
    length: int

    shape_name = "tally"
    input_shape = property(lambda layer: (layer.length,))

    def problem(self, pass_name):
        return Tally(self.length)

    def fields(self):
        return {"op": "tally", "input": self.input_shape}


def by_torch(x, total, save_preact=True):
    return total.add_(x).square().half(), (1 - 2 * (x < 0)).int()


@dataclasses.dataclass(frozen=True)
class TallyOp(Op):
    problem_types = (Tally,)
    fields = ("input",)
    passes = ("forward",)

    def key(self, problem):
        return TallyKey.of(problem)

    def families(self):
        return self.task(Tally(1)).FAMILIES

    def task(self, problem):
        from tests.ops.tally.task import TallyTask

        return TallyTask(problem)

    def reference(self, problem):
        return by_torch

    def operations(self, record):
        return {"tally": ()}

    def layer(self, record):
        if record.get("op") != "tally":
            return None
        return TallyLayer(length=fields.shape(record, "input")[0], passes=self.passes)

    def pass_of(self, problem):
        return TallyLayer(length=problem.length, passes=self.passes), "forward"


TALLY = TallyOp()
_plans = memos.owned(PlanCache())


def tally(x, total):
    options = settings.current()

    def call():
        key = (len(x), x.device, options)
        return (_plans.get(key) or _plans.miss(key, TALLY, Tally(len(x)), x.device, options)).run(x, total)

    def described():
        return observers.described(lambda: TALLY.pass_of(Tally(len(x)))[:1], options.backend, x, None)

    return observers.watch(call, described) if observers.observers else call()
