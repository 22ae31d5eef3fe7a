import itertools

import pytest
import torch

from tconv import compat
from tests.compat.test_compat import assert_same, randn

TRANSPOSES = list(itertools.product([False, True], repeat=2))


def operands(a_batch, b_batch, transposes, sizes=(3, 4, 5), device="cpu"):
    """a and b, each dense as it is passed, and their product."""
    rows, depth, columns = sizes
    a = randn(*a_batch, *((depth, rows) if transposes[0] else (rows, depth)), device=device)
    b = randn(*b_batch, *((columns, depth) if transposes[1] else (depth, columns)), device=device)
    return a, b, (a.mT if transposes[0] else a) @ (b.mT if transposes[1] else b)


@pytest.mark.parametrize("transposes", TRANSPOSES, ids=str)
@pytest.mark.parametrize(
    "batches", [((), (1, 1)), ((2,), (3, 2)), ((3, 1), (1, 2)), ((3, 2), (2,)), ((3, 2), (3, 1))], ids=str
)
def test_batch_axes_broadcast_at_any_size(batches, transposes):
    for sizes in [(3, 4, 5), (1, 4, 5), (3, 1, 5), (3, 4, 1), (1, 1, 1), (0, 4, 5), (3, 0, 5), (3, 4, 0)]:
        a, b, product = operands(*batches, transposes, sizes)
        bias = randn(sizes[2])
        assert_same(compat.matmul(a, b, *transposes, bias=bias), product + bias, (a, b, bias))


@pytest.mark.parametrize("batches", [((3,), ()), ((), (3,)), ((3,), (3,))], ids=str)
@pytest.mark.parametrize("transpose_b", [False, True])
def test_a_bias_and_a_slope_broadcast_to_the_result(batches, transpose_b):
    """Every size is 3, so that a vector along the wrong axis would fit too."""
    shapes = [(), (3,), (3, 1), (3, 1, 1), (3, 3, 1), (3, 3, 3)]
    for bias_shape, slope_shape in itertools.product(shapes, repeat=2):
        a, b, product = operands(*batches, (False, transpose_b), (3, 3, 3))
        bias, slope = randn(*bias_shape), randn(*slope_shape)
        got = compat.matmul(a, b, False, transpose_b, bias=bias, activation="prelu", slope=slope)
        sums = product + bias
        assert_same(got, torch.where(sums > 0, sums, slope * sums), (a, b, bias, slope))


@pytest.mark.parametrize("transposes", TRANSPOSES, ids=str)
def test_every_form_follows_autocast(transposes):
    a, b = torch.randn(2, 3, 3), torch.randn(2, 3, 3)
    with torch.autocast("cpu", torch.bfloat16):
        assert compat.matmul(a, b, *transposes, bias=torch.ones(3)).dtype == torch.bfloat16
