"""The path that only a GPU takes: a plan's arguments to the driver, for AMD by way of Triton's launcher."""

import struct
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import triton

from tconv.errors import KernelError
from tconv.hardware import gpu
from tconv.launch import driver, triton_api
from tconv.launch.family import Candidate
from tconv.launch.launch import Dynamic
from tconv.launch.layout import Layout
from tconv.launch.plan import Plan
from tconv.launch.tensors import TensorSpec
from tconv.launch.triton_api import compiler, images, loader
from tconv.ops import task_of
from tconv.ops.conv.activation import Activation
from tests.kernels.contract import CASES, family_named, sample_case
from tests.kernels.test_compile import supported
from tests.oracle import check
from tests.tasks import FAMILIES
from tools import cudasim

pytestmark = [pytest.mark.cuda, pytest.mark.oldest, pytest.mark.usefixtures("simulator", "unloaded")]


@pytest.fixture
def unloaded(monkeypatch):
    monkeypatch.setattr(driver, "_functions", {})
    monkeypatch.setattr(compiler, "_binaries", {})


@pytest.fixture
def by_triton(monkeypatch):
    monkeypatch.setattr(driver, "launcher", triton_api.launcher)


@pytest.mark.long
@pytest.mark.parametrize("launcher", ["unloaded", "by_triton"], ids=["driver", "triton"])
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
def test_the_driver_receives_what_the_binary_declares(family, launcher, request):
    request.getfixturevalue(launcher)
    problem = supported(family, sample_case(family.name))[0]
    check_launch(family, problem)
    check_launch(family, with_samples_far_apart(problem))
    if family.name == "depthwise_tile":
        # Its slope is a float64 number among the pointers.
        check_launch(family, problem._replace(dtype=torch.float64, activation=Activation("leaky_relu", -0.1)))
        check_launch(family, problem._replace(activation=Activation("leaky_relu", 0.3)))


def test_a_tensor_on_another_gpu_is_launched_there(triton_backend):
    torch.ones(1, device="cuda:0")
    with torch.cuda.stream(stream := torch.cuda.Stream("cuda:1")), torch.cuda.device(0):
        check(CASES["depthwise_3x3"], "cuda:1")
        assert torch.cuda.current_device() == 0
    assert {launch[1:3] for launch in cudasim.launches} == {(1, stream.cuda_stream)}


def test_a_binary_that_triton_failed_to_load_loads_the_next_time(by_triton):
    family = family_named("depthwise_tile")
    problem = supported(family, sample_case(family.name))[0]
    no_memory = mock.patch.object(
        triton.runtime.driver.active.utils, "load_binary", side_effect=RuntimeError("no memory")
    )
    with no_memory, pytest.raises(RuntimeError, match="no memory"):
        check_launch(family, problem)
    check_launch(family, problem)


def test_a_binary_that_the_driver_failed_to_load_loads_the_next_time():
    family = family_named("depthwise_tile")
    problem = supported(family, sample_case(family.name))[0]
    no_memory = mock.patch.object(driver._driver(), "cuModuleLoadData", return_value=2)
    with no_memory, pytest.raises(RuntimeError, match="CUDA error 2: out of memory"):
        check_launch(family, problem)
    check_launch(family, problem)


def test_a_binary_with_other_parameters_is_refused(monkeypatch):
    family = family_named("depthwise_tile")
    monkeypatch.setitem(images._FORMATS, "i32", "<q")
    with pytest.raises(KernelError, match="parameters that tconv does not know"):
        check_launch(family, supported(family, sample_case(family.name))[0])


def test_threads_with_no_context_share_a_plan():
    family, info = family_named("depthwise_tile"), gpu.describe(device := torch.device("cuda", 0))
    problem = supported(family, sample_case(family.name))[0]
    plan = Plan(problem, Candidate(family, family.default(problem, info)), info, device)
    x, *others = task_of(problem).make_inputs(device)
    inputs = [
        torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device).fill_(n) for n in range(8)
    ]
    expected = [plan(each, *others)[0] for each in inputs]

    def without_a_context(each):
        assert driver._driver().cuCtxSetCurrent(None) == 0
        return plan(each, *others)[0]

    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(without_a_context, inputs), expected))


def test_tritons_launcher_walks_the_arguments_only_once(by_triton, triton_backend, launched, monkeypatch):
    check(CASES["depthwise_3x3"], "cuda")
    monkeypatch.setattr(loader, "map_leaves", None)
    check(CASES["depthwise_3x3"], "cuda")
    assert launched.kinds == ["fprop", "dgrad", "wgrad"] * 2


def test_a_first_step_gives_no_warning_and_fuses_its_products(
    triton_backend, launched, monkeypatch, tmp_path
):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check(CASES["depthwise_3x3"], "cuda")
    assert len(launched) == 3
    assert {binary.metadata.enable_fp_fusion for binary in compiler._binaries.values()} == {True}


def with_samples_far_apart(problem):
    first, *others = problem.tensors
    wide = Layout((2**32, *first.strides[1:]))
    if problem.kind == "backward":
        return problem._replace(tensors=(first._replace(layout=wide), *others))
    return problem._replace(**{problem.roles[0]: wide})


def bits_of(arguments, addresses):
    for argument in arguments:
        if isinstance(argument, TensorSpec):
            yield addresses[argument.name]
        elif isinstance(argument, tuple):
            yield from bits_of(argument, addresses)
        elif isinstance(argument, Dynamic):
            form = {"fp32": "<f", "fp64": "<d"}.get(argument.type)
            yield int.from_bytes(struct.pack(form, argument.value), "little") if form else argument.value


def check_launch(family, problem):
    """The kernels are not run, so the tensors need not be as large as the problem says."""
    info = gpu.describe(device := torch.device("cuda", 0))
    plan = Plan(problem, Candidate(family, family.default(problem, info)), info, device)
    given, made = ([spec for spec in problem.tensors if spec.is_given == own] for own in (True, False))
    operands = [torch.empty(8, dtype=spec.dtype, device=device) for spec in given]
    with (
        torch.cuda.stream(stream := torch.cuda.Stream()),
        mock.patch.object(cudasim.kernels, "_run", return_value=1.0) as run,
    ):
        results = plan(*operands)

    pairs = [*zip(given, operands, strict=False), *zip(made, results, strict=True)]
    addresses = {spec.name: tensor.data_ptr() for spec, tensor in pairs if spec.is_present}
    for launch, call in zip(plan.launches, run.call_args_list, strict=True):
        program, seen, received, shared_bytes = call.args
        for at, argument in enumerate(triton_api.run_time_arguments(launch)):
            if isinstance(argument, TensorSpec) and argument.access == "scratch":
                addresses.setdefault(argument.name, received[at])
        # Triton appends two pointers to scratch memory, which these kernels do not use.
        assert received == [*bits_of(launch.ordered, addresses), 0, 0]
        assert seen == (launch.kernel.__name__, 0, stream.cuda_stream, (launch.programs, 1, 1))
        binary = triton_api.compile_launch(launch, info, 0)
        assert (program.kernel.threads, shared_bytes) == (32 * launch.warps, binary.metadata.shared)
