import math
import weakref

import pytest
import torch
from hypothesis import given, settings
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tconv.errors import KernelError
from tconv.launch import triton_api
from tconv.launch.layout import Layout
from tconv.launch.tensors import DTYPES
from tconv.ops import task_of
from tconv.ops.conv import activation, blocks, reference
from tconv.ops.conv.problem import ConvSpec
from tconv.tuning.race import Race
from tconv.workloads.workload import parse_layer
from tests.kernels.contract import problems
from tests.oracle import Case
from tests.rigged import after_each_plan
from tests.runtime.support import CARD, DEFAULT, FORWARD
from tests.strategies import cases
from tests.tasks import default_candidate, require_right

CASE = Case((5, 8, 9, 9), (8, 4, 3, 3), stride=2, padding=1, groups=2)
CPU = torch.device("cpu")


def test_scratch_tensors_lie_as_the_calls_do():
    problem = problems(CASE, input_strides=[2000, 1, 200, 20], offset=1)[0]
    first, second, *_ = inputs_of(problem)
    assert (Layout.of(first), Layout.of(second)) == (((2000, 1, 200, 20), False), problem.w)


def inputs_of(problem):
    return task_of(problem).make_inputs(CPU)


def torchs(problem, first, second, bias=None, slope=None):
    return reference.bind(ConvSpec("fprop", problem.geometry, ()), problem.kind)(first, second, bias)


def giving(problem, result):
    return lambda *inputs: {problem.tensor(problem.roles[2]).name: result}


@pytest.mark.parametrize("most", [pytest.param(1, marks=pytest.mark.long), 40])
def test_the_reference_is_the_same_in_blocks(most, monkeypatch):
    monkeypatch.setattr(blocks, "MOST_ELEMENTS", most)

    @settings(max_examples=25)
    @given(cases().filter(lambda case: problems(case)[0].geometry.multiply_adds < 3000))
    def run(case):
        for problem in problems(case, dtype="float64", bias=True):
            (first, second, bias, *_), role = [*inputs_of(problem), None], problem.roles[2]
            whole = torchs(problem, first, second)
            if problem.bias and role != "w":
                whole = whole + bias.view(-1, *[1] * case.rank)
            pieced = torch.zeros_like(whole)
            for block, exact in blocks.expected_results(problem.kind, problem.geometry, first, second, bias):
                block.of(pieced, role).add_(exact)
            torch.testing.assert_close(pieced, whole)

    run()


class Memory(TorchDispatchMode):
    """Counts the bytes that tensors hold at once."""

    live = peak = 0

    def __init__(self):
        super().__init__()
        self._seen = weakref.WeakSet()

    def __torch_dispatch__(self, function, types, arguments, named=None):
        results = function(*arguments, **(named or {}))
        for storage in (
            leaf.untyped_storage() for leaf in tree_leaves(results) if isinstance(leaf, torch.Tensor)
        ):
            if storage not in self._seen:
                self._seen.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return results

    def _add(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)


@pytest.mark.parametrize("position", range(3))
@pytest.mark.parametrize(
    "case",
    [
        Case((64, 8, 16, 16), (8, 1, 3, 3), padding=1, groups=8),
        Case((1, 8, 128, 128), (8, 4, 3, 3), padding="same", stride=2, groups=2),
        Case((1, 128, 4, 4), (128, 128, 3, 3), "conv_transpose", padding=1),
    ],
    ids=["many samples", "one large sample", "a large weight"],
)
def test_a_check_holds_a_dozen_blocks_beyond_the_passes_own_tensors(case, position, monkeypatch):
    assert 12 * blocks.MOST_ELEMENTS * 8 <= 256 * 2**20
    monkeypatch.setattr(blocks, "MOST_ELEMENTS", 2**12)
    problem = problems(case, bias=False)[position]
    result = torchs(problem, *inputs_of(problem))
    with Memory() as memory:
        require_right(problem, giving(problem, result.clone()))
    assert problem.least_bytes < memory.peak <= problem.least_bytes + 12 * 2**12 * 8


@pytest.mark.parametrize("error", [0.1, math.nan])
@pytest.mark.parametrize("dtype", DTYPES)
def test_rounding_passes_and_one_wrong_element_does_not(dtype, error):
    problem = problems(CASE, dtype=dtype)[0]
    result = torchs(problem, *(operand.double() for operand in inputs_of(problem)[:3])).to(problem.dtype)
    require_right(problem, giving(problem, result))
    result[4, 7, 4, 4] += error
    with pytest.raises(KernelError, match="1 of 1000 values"):
        require_right(problem, giving(problem, result))


def test_an_unwritten_element_fails_the_check(monkeypatch):
    monkeypatch.setattr(triton_api, "interpret", lambda launch, tensors: None)
    with pytest.raises(KernelError, match="192 of 192 values differ"):
        Race(task_of(FORWARD), CPU).require_right(DEFAULT)


@pytest.mark.parametrize("distance", [-1, 1000])
@pytest.mark.parametrize(("name", "position"), [("y", 0), ("preact", 0), ("partials", 2)])
def test_a_stray_store_lands_in_a_guard_zone_and_fails_the_check(name, position, distance, monkeypatch):
    def stray(launch, tensors):
        tensor = tensors[name]
        beyond = tensor.storage_offset() + (distance if distance < 0 else tensor.numel() + distance)
        tensor.as_strided((1,), (1,), beyond).zero_()

    monkeypatch.setattr(triton_api, "interpret", stray)
    case = Case((16, 2, 6, 6), (2, 1, 3, 3), groups=2, layout="contiguous", activation="silu")
    problem = problems(case)[position]
    with pytest.raises(KernelError, match="it writes outside its tensors"):
        Race(task_of(problem), CPU).require_right(default_candidate(problem, CARD))


def test_a_wrong_bias_gradient_fails_the_check():
    problem = problems(Case((5, 8, 9, 9), (8, 1, 3, 3), groups=8))[2]

    def right(x, dy):
        return {"dw": torchs(problem, x, dy), "dbias": reference.sum_per_channel(dy)}

    def wrong(x, dy):
        results = right(x, dy)
        results["dbias"][3] += 1
        return results

    require_right(problem, right)
    with pytest.raises(KernelError, match="1 of 8 values"):
        require_right(problem, wrong)


@pytest.mark.parametrize(("weight", "groups", "passes"), [((32, 1, 3), 32, False), ((32, 16, 3), 2, True)])
def test_only_a_kernel_that_multiplies_in_tf32_gets_its_tolerance(weight, groups, passes, monkeypatch):
    after_each_plan(monkeypatch, lambda plan, result: result.mul_(1 - 2**-10))
    layer = parse_layer({"input": [2, 32, 20], "weight": weight, "groups": groups, "dtype": "float32"})
    problem = layer.problem("forward")._replace(tf32=True)
    plan = Race(task_of(problem), CPU).checked(default_candidate(problem, CARD))
    assert (plan is not None) == passes


def test_hardswish_is_spelt_out_since_a_gpus_is_not_exact_in_float64(monkeypatch):
    sixth = float(torch.tensor(1 / 6, dtype=torch.float32))
    monkeypatch.setitem(activation._WITHOUT_SLOPE, "hardswish", lambda x: x * (x + 3).clamp(0, 6) * sixth)
    record = {"input": [2, 4, 20], "weight": [4, 1, 3], "groups": 4, "dtype": "float64"}
    layer = parse_layer(record | {"activation": "hardswish"})
    problem = layer.problem("forward")
    assert Race(task_of(problem), CPU).checked(default_candidate(problem, CARD))


def test_the_reference_runs_no_transposed_convolution_and_no_cudnn_trials(monkeypatch):
    """Without a library for float64, as on ROCm, a transposed depthwise one loops over groups and samples."""
    seen = []

    class Convolutions(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments, named=None):
            if "convolution" in str(function):
                is_transposed = next(flag for flag in arguments if isinstance(flag, bool))
                seen.append((is_transposed, torch.backends.cudnn.benchmark))
            return function(*arguments, **(named or {}))

    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    for problem in problems(Case((2, 4, 5), (4, 1, 3), "conv_transpose", bias=False, groups=4)):
        result = torchs(problem, *inputs_of(problem))
        with Convolutions():
            require_right(problem, giving(problem, result))
    assert (seen, torch.backends.cudnn.benchmark) == ([(False, False)] * 3, True)
