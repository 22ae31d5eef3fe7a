"""The path that only a GPU takes: a plan's arguments, through Triton's launcher, to the CUDA driver."""

import collections
import contextlib
import ctypes
import re
import struct
from unittest import mock

import pytest
import torch
import triton

from tconv.conv.activation import Activation
from tconv.hardware.device import target
from tconv.kernels import FAMILIES
from tconv.launch import triton_api
from tconv.launch.family import Choice
from tconv.launch.launch import Dynamic
from tconv.launch.layout import Layout
from tconv.launch.plan import Plan
from tconv.launch.tensors import TensorSpec
from tconv.launch.triton_api import loader
from tests.kernels.contract import family_named, sample_case
from tests.kernels.test_compile import supported
from tools import stand_in_driver


@pytest.mark.oldest
@pytest.mark.long
def test_the_driver_receives_what_the_binary_declares(tmp_path):
    script = "from tests.launch.test_launcher import launch_each_family; launch_each_family()"
    launched = collections.Counter(stand_in_driver.run(script, tmp_path).split())
    assert launched == {family.name: 4 if family.name == "depthwise_tile" else 2 for family in FAMILIES}


def test_a_tensor_on_another_gpu_is_launched_there(tmp_path):
    script = "from tests.launch.test_launcher import launch_on_the_second_gpu; launch_on_the_second_gpu()"
    assert stand_in_driver.run(script, tmp_path) == "loaded on 1, launched on 1 and its stream, back on 0\n"


@pytest.mark.oldest
@pytest.mark.long
def test_a_binary_whose_load_failed_loads_the_next_time(tmp_path):
    script = "from tests.launch.test_launcher import launch_after_a_failed_load; launch_after_a_failed_load()"
    assert stand_in_driver.run(script, tmp_path) == "depthwise_tile\n"


@pytest.mark.oldest
@pytest.mark.long
@pytest.mark.parametrize("change", ["version", "name", "source"])
def test_the_public_launcher_serves_a_triton_whose_private_one_may_differ(change, tmp_path):
    script = f"from tests.launch.test_launcher import launch_publicly; launch_publicly({change!r})"
    assert stand_in_driver.run(script, tmp_path) == "depthwise_tile\ndepthwise_tile\ngemm_wgrad\n"


def launch_publicly(change):
    library = stand_in_driver.activate()
    if change == "version":
        loader._KNOWN_VERSIONS = ()
    elif change == "name":
        loader.replaced = lambda binary, name, value: binary.renamed
    else:
        loader.types = mock.Mock(SimpleNamespace=lambda **_: object())
    for family in map(family_named, ("depthwise_tile", "depthwise_tile", "gemm_wgrad")):
        with mock.patch.object(loader, "_public_launcher", wraps=loader._public_launcher) as public:
            check_launch(library, family, supported(family, sample_case(family.name))[0])
        assert public.called


def launch_after_a_failed_load():
    library, family = stand_in_driver.activate(), family_named("depthwise_tile")
    problem = supported(family, sample_case(family.name))[0]
    no_memory = mock.patch.object(
        triton.runtime.driver.active.utils, "load_binary", side_effect=RuntimeError("no memory")
    )
    with no_memory, pytest.raises(RuntimeError, match="no memory"):
        check_launch(library, family, problem)
    check_launch(library, family, problem)


def launch_on_the_second_gpu():
    library, current, launched_on = stand_in_driver.activate(), [0], []

    @contextlib.contextmanager
    def select(where):
        current.append(where.index)
        yield
        current.pop()

    def stream_of(index):
        launched_on.append(current[-1])
        return stand_in_driver.STREAM + index

    driver = triton.runtime.driver.active
    driver.get_current_device = torch.cuda.current_device = lambda: current[-1]
    driver.get_current_stream, torch.cuda.device = stream_of, select
    family, device = family_named("depthwise_tile"), target("sm_90")
    problem = supported(family, sample_case(family.name))[0]
    with mock.patch.object(driver.utils, "load_binary", wraps=driver.utils.load_binary) as load:
        plan = Plan(problem, Choice(family, family.default(problem, device)), device, torch.device("cuda", 1))
    plan(*(torch.empty(8, dtype=problem.dtype) for _ in range(3)))
    assert (ctypes.c_uint64 * 8).in_dll(library, "streams")[0] == stand_in_driver.STREAM + 1
    loaded_on = load.call_args.args[-1]
    print(f"loaded on {loaded_on}, launched on {launched_on[-1]} and its stream, back on {current[-1]}")


def launch_each_family():
    library = stand_in_driver.activate()
    for family in FAMILIES:
        problem = supported(family, sample_case(family.name))[0]
        check_launch(library, family, problem)
        if family.name == "depthwise_tile":
            # Its slope is a float64 number among the pointers.
            leaky = problem._replace(dtype=torch.float64, activation=Activation("leaky_relu", -0.1))
            check_launch(library, family, leaky)
            check_launch(library, family, problem._replace(activation=Activation("leaky_relu", 0.3)))
        check_launch(library, family, with_samples_far_apart(problem))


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


def check_launch(library, family, problem):
    device = target("sm_90")
    plan = Plan(problem, Choice(family, family.default(problem, device)), device, torch.device("cuda", 0))
    sizes = (ctypes.c_int * 128 * 8).in_dll(library, "parameter_bytes")
    binaries = [triton_api.compile_launch(launch, device, 0) for launch in plan.launches]
    declared = [
        re.findall(r"^\s*\.param \.[ubf](\d+)", binary.asm["ptx"], re.MULTILINE) for binary in binaries
    ]
    for row, bits in zip(sizes, declared, strict=False):
        row[: len(bits) + 1] = [*(int(count) // 8 for count in bits), 0]
    launches = stand_in_driver.launch_counter(library)
    launches.value = 0

    given, made = ([spec for spec in problem.tensors if spec.is_given == own] for own in (True, False))
    operands = [torch.empty(8, dtype=spec.dtype) for spec in given]
    results = plan(*operands)

    assert launches.value == len(plan.launches)
    received = (ctypes.c_uint64 * 128 * 8).in_dll(library, "parameters")
    pairs = [*zip(given, operands, strict=False), *zip(made, results, strict=True)]
    addresses = {spec.name: tensor.data_ptr() for spec, tensor in pairs if spec.is_present}
    for number, (launch, binary) in enumerate(zip(plan.launches, binaries, strict=True)):
        for at, argument in enumerate(triton_api.run_time_arguments(launch)):
            if isinstance(argument, TensorSpec) and argument.access == "scratch":
                addresses.setdefault(argument.name, received[number][at])
        # Triton appends two pointers to scratch memory, which these kernels do not use.
        expected = [*bits_of(launch.ordered, addresses), 0, 0]
        assert received[number][: len(declared[number])] == expected
        shape = (ctypes.c_uint * 7 * 8).in_dll(library, "shapes")[number][:]
        assert shape == [launch.programs, 1, 1, 32 * launch.warps, 1, 1, binary.metadata.shared]
        assert (ctypes.c_uint64 * 8).in_dll(library, "streams")[number] == stand_in_driver.STREAM
    print(family.name)
