"""The toy operator's kernel and its task."""

import triton
import triton.language as tl

from tconv.launch.family import Family, Scope, combinations
from tconv.launch.launch import Dynamic, Launch
from tconv.launch.sizes import ceil_div
from tconv.tuning.family_task import FamilyTask
from tconv.tuning.task import Expected
from tests.ops.tally.problem import TallyKey


@triton.jit
def tally(length, signs, square, total, x, BLOCK: tl.constexpr, GAIN: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, at < length).to(tl.float32)
    before = tl.load(total + at, at < length)
    tl.store(total + at, before + GAIN * values, at < length)
    tl.store(square + at, ((before + values) * (before + values)).to(tl.float16), at < length)
    tl.store(signs + at, tl.where(values < 0, -1, 1), at < length)


def family(gain=1, **changes):
    """The arguments plant faults."""

    def launches(problem, config, info):
        arguments = {spec.name: spec for spec in problem.tensors} | changes
        arguments |= {"length": Dynamic(problem.length), "BLOCK": config["block"], "GAIN": gain}
        return [Launch(tally, ceil_div(problem.length, config["block"]), arguments, 1)]

    space = list(combinations(block=(32, 64, 128)))
    return Family(
        "tally", 1, Scope(("tally",)), lambda _: True, lambda *_: space, lambda *_: space[-1], launches
    )


class TallyTask(FamilyTask):
    FAMILIES = (family(),)

    @property
    def key(self):
        return TallyKey.of(self.problem)

    def expected(self, inputs):
        x, total = (tensor.double() for tensor in inputs)
        total = total + x
        return [Expected("total", total), Expected("square", total**2), Expected("signs", 1 - 2 * (x < 0))]
