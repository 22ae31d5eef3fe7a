"""The interpreter's repairs, without which the contract suite would prove little."""

import pytest
import torch
import triton
import triton.language as tl

from tconv.errors import KernelError
from tconv.launch import triton_api
from tconv.launch.launch import Launch
from tconv.launch.tensors import TensorSpec
from tconv.ops.conv.kernels.common.indexing import Indexer, divide, in_runs
from tests.kernels.contract import CASES, problems


@triton.jit
def copy(source, result, READ: tl.constexpr, WRITE: tl.constexpr, SQUARE: tl.constexpr, SIZE: tl.constexpr):
    values = tl.load(source + tl.arange(0, SIZE) + READ)
    if SQUARE:
        values *= values
    tl.store(result + tl.arange(0, SIZE) + WRITE, values.to(result.dtype.element_ty))


@triton.jit
def quotients(source, result, divisor, SIZE: tl.constexpr):
    numbers = tl.load(source + tl.arange(0, SIZE)).to(tl.int32)
    tl.store(result + tl.arange(0, SIZE), divide(numbers, divisor).to(tl.float64))


def interpret(kernel, source, result, *scalars, access="write"):
    specs = (
        TensorSpec("source", "read", source.dtype, source.shape),
        TensorSpec("result", access, result.dtype, result.shape),
    )
    arguments = dict(zip(kernel.arg_names, (*specs, *scalars, len(source)), strict=True))
    triton_api.interpret(Launch(kernel, 1, arguments, 1), {"source": source, "result": result})
    return result


def test_casts_to_bfloat16_round_to_nearest():
    source = torch.randn(1024)
    assert torch.equal(interpret(copy, source, torch.empty(1024).bfloat16(), 0, 0, False), source.bfloat16())


def test_bfloat16_arithmetic_is_refused():
    with pytest.raises(KernelError, match="widen"):
        interpret(copy, torch.ones(8).bfloat16(), torch.empty(8), 0, 0, True)


@pytest.mark.parametrize(
    ("read", "write", "access"), [(1, 0, "load"), (-1, 0, "load"), (0, 1, "store"), (0, -1, "store")]
)
def test_an_access_out_of_bounds_is_caught_before_it_happens(read, write, access):
    storage = torch.zeros(10)
    with pytest.raises(KernelError, match=f"{access} is out of bounds"):
        interpret(copy, torch.ones(10)[1:9], storage[1:9], read, write, False)
    assert not storage.any()


def test_a_store_to_an_operand_is_caught():
    with pytest.raises(KernelError, match="store is out of bounds"):
        interpret(copy, torch.ones(8), torch.zeros(8), 0, 0, False, access="read")


@triton.jit
def claims_runs(source, result, STEP: tl.constexpr, START: tl.constexpr, SIZE: tl.constexpr):
    offsets = in_runs(START + tl.arange(0, 4)[:, None] * STEP, tl.zeros((1, 1), tl.int32), 2, 0)
    tl.store(result + offsets, tl.load(source + offsets))


def test_a_false_claim_of_aligned_runs_is_caught():
    assert interpret(claims_runs, torch.ones(8), torch.zeros(8), 1, 2).tolist() == [0, 0, 1, 1, 1, 1, 0, 0]
    for step, start in [(2, 0), (1, 1)]:
        with pytest.raises(KernelError, match="aligned runs"):
            interpret(claims_runs, torch.ones(8), torch.zeros(8), step, start)


def test_triton_is_left_as_it_was():
    before = (dict(vars(tl)), dict(vars(tl.core)), dict(vars(tl.tensor)), triton.JITFunction.__call__)
    with pytest.raises(KernelError):
        interpret(copy, torch.ones(8), torch.zeros(8), 1, 0, False)
    assert (dict(vars(tl)), dict(vars(tl.core)), dict(vars(tl.tensor)), triton.JITFunction.__call__) == before


@pytest.mark.parametrize("divisor", [1, 2, 3, 7, 56, 641, 65_537, 2**30 + 1, 2**31 - 1])
def test_division_by_multiplying_is_exact(divisor):
    edges = [0, 1, divisor - 1, divisor, 2**31 - 1, (2**31 - 1) // divisor * divisor - 1]
    numbers = torch.cat([torch.tensor(edges), torch.randint(2**31, (250,))])
    (argument,) = Indexer(problems(CASES["unet"])[0]).divisors([divisor])
    result = interpret(quotients, numbers.double(), torch.empty(256).double(), argument)
    assert torch.equal(result.long(), numbers // divisor)
