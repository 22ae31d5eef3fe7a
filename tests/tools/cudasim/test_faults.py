"""The faults that ruin a process on a GPU do so on the simulator too."""

import signal

import pytest

from tests.tools.cudasim.support import in_new_process

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("simulator"), pytest.mark.long]


@pytest.mark.parametrize("wait", ["x.sum().item()", "x.nonzero()", "torch.cuda.synchronize()"])
def test_a_capture_refuses_to_wait(wait):
    # A failed capture leaves torch in a state that would spoil later tests.
    program = f"x = torch.ones(2, device='cuda')\nwith torch.cuda.graph(torch.cuda.CUDAGraph()): {wait}"
    assert "operation not permitted when stream is capturing" in in_new_process(program).stderr


def test_a_crash_shows_later_and_lasts():
    done = in_new_process(
        "x = torch.ones(3, 200, device='cuda'); doubled(x, 2**36); print('launched')\n"
        "try: torch.cuda.synchronize()\n"
        "except RuntimeError as error: print(error)\n"
        "x + 1"
    )
    assert done.stdout.startswith("launched\nCUDA error: an illegal memory access")
    assert "CUDA error: an illegal memory access" in done.stderr


def test_the_host_cannot_read_the_devices_memory():
    program = "import ctypes; ctypes.string_at(torch.ones(1, device='cuda').data_ptr(), 4)"
    assert in_new_process(program).returncode == -signal.SIGSEGV


def test_a_kernel_cannot_reach_another_device():
    # Until device 0 has a context, torch leaves that of device 1 current.
    program = "x = torch.ones(1, device='cuda'); doubled(torch.ones(3, 200, device='cuda:1')); x.item()"
    assert "illegal memory access" in in_new_process(program).stderr


def test_a_forked_child_cannot_use_the_device():
    program = (
        "import os; torch.cuda.is_available()\nif os.fork(): os.wait()\nelse: torch.ones(1, device='cuda')"
    )
    assert "Cannot re-initialize CUDA in forked subprocess" in in_new_process(program).stderr


def test_devices_can_be_hidden():
    assert in_new_process("print(torch.cuda.is_available())", CUDA_VISIBLE_DEVICES="").stdout == "False\n"
