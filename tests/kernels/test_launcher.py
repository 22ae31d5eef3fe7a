"""The path that only a GPU takes: a plan's arguments, through Triton's launcher, to the CUDA driver."""

import ctypes
import re

import torch

from tconv.device import target
from tconv.kernels import FAMILIES, triton_api
from tconv.kernels.family import Choice
from tconv.kernels.launch import RESULT, WORKSPACE, Dynamic
from tconv.kernels.plan import Plan
from tconv.layout import Layout
from tests.kernels import stand_in_driver
from tests.kernels.contract import sample_case
from tests.kernels.test_compile import supported


def test_the_driver_receives_what_the_binary_declares(tmp_path):
    script = "from tests.kernels.test_launcher import launch_each_family; launch_each_family()"
    assert stand_in_driver.run(script, tmp_path).split() == [family.name for family in FAMILIES for _ in "12"]


def launch_each_family():
    library = stand_in_driver.activate()
    for family in FAMILIES:
        problem = supported(family, sample_case(family.name))[0]
        check_launch(library, family, problem)
        first = problem.roles[0]
        wide = Layout((2**32, *problem.layout(first).strides[1:]))
        check_launch(library, family, problem._replace(**{first: wide}))


def dynamic_values(scalars):
    for scalar in scalars:
        if isinstance(scalar, tuple):
            yield from dynamic_values(scalar)
        elif isinstance(scalar, Dynamic):
            yield scalar.value


def check_launch(library, family, problem):
    device = target("sm_90")
    plan = Plan(problem, Choice(family, family.default(problem, device)), device, torch.device("cuda", 0))
    sizes = (ctypes.c_int * 128 * 8).in_dll(library, "parameter_bytes")
    binaries = [triton_api.compile_launch(launch, device, 0) for launch in plan.launches]
    declared = [
        re.findall(r"^\s*\.param \.[ub](\d+)", binary.asm["ptx"], re.MULTILINE) for binary in binaries
    ]
    for row, bits in zip(sizes, declared, strict=False):
        row[: len(bits) + 1] = [*(int(count) // 8 for count in bits), 0]
    launches = stand_in_driver.launch_counter(library)
    launches.value = 0

    operands = [torch.empty(8, dtype=problem.dtype) for _ in range(3)]
    result = plan(*operands[:2], operands[2] if problem.bias else None)

    assert launches.value == len(plan.launches)
    received = (ctypes.c_uint64 * 128 * 8).in_dll(library, "parameters")
    addresses = {**dict(enumerate(tensor.data_ptr() for tensor in operands)), RESULT: result.data_ptr()}
    for number, (launch, binary) in enumerate(zip(plan.launches, binaries, strict=True)):
        slots = [buffer.slot for buffer in launch.buffers]
        if WORKSPACE in slots:
            addresses.setdefault(WORKSPACE, received[number][slots.index(WORKSPACE)])
        # Triton appends two pointers to scratch memory, which these kernels do not use.
        expected = [*(addresses[slot] for slot in slots), *dynamic_values(launch.scalars), 0, 0]
        assert received[number][: len(declared[number])] == expected
        shape = (ctypes.c_uint * 7 * 8).in_dll(library, "shapes")[number][:]
        assert shape == [launch.programs, 1, 1, 32 * launch.warps, 1, 1, binary.metadata.shared]
        assert (ctypes.c_uint64 * 8).in_dll(library, "streams")[number] == stand_in_driver.STREAM
    print(family.name)
