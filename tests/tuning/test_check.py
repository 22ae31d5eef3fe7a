import math

import pytest
import torch

from tconv import reference
from tconv.errors import KernelError
from tconv.layout import Layout
from tconv.problem import DTYPES, Operation
from tconv.tuning import check
from tests.kernels.contract import problems
from tests.oracle import Case

CASE = Case((5, 8, 9, 9), (8, 4, 3, 3), stride=2, padding=1, groups=2)
CPU = torch.device("cpu")


def test_scratch_tensors_lie_as_the_calls_do():
    problem = problems(CASE, input_strides=[2000, 1, 200, 20], offset=1)[0]
    scratch = check.Scratch(problem, CPU)
    assert (Layout.of(scratch.first), Layout.of(scratch.second)) == (((2000, 1, 200, 20), False), problem.w)


@pytest.mark.parametrize("position", range(3))
def test_the_reference_is_the_same_in_parts(position, monkeypatch):
    problem = problems(CASE)[position]
    whole = check.Scratch(problem, CPU).expected
    monkeypatch.setattr(check, "_CHUNK_ELEMENTS", 2 * 8 * 81)
    torch.testing.assert_close(check.Scratch(problem, CPU).expected, whole)


@pytest.mark.parametrize("error", [0.1, math.nan])
@pytest.mark.parametrize("dtype", DTYPES)
def test_rounding_passes_and_one_wrong_element_does_not(dtype, error):
    problem = problems(CASE, dtype=dtype)[0]
    expected = check.Scratch(problem, CPU).expected
    result = expected.to(problem.dtype, copy=True)
    check.require_close(problem, result, expected)
    result[4, 7, 4, 4] += error
    with pytest.raises(KernelError, match="1 of 1000 values"):
        check.require_close(problem, result, expected)


def test_a_wrong_bias_gradient_fails_the_check():
    problem = problems(Case((5, 8, 9, 9), (8, 1, 3, 3), groups=8))[2]
    scratch = check.Scratch(problem, CPU)
    right = reference.bind(Operation("fprop", problem.geometry, ()), "wgrad")
    scratch.require_right(right)
    scratch.bias[3] += 1
    with pytest.raises(KernelError, match="1 of 8 values"):
        scratch.require_right(lambda first, second, bias: right(first, second, None))
