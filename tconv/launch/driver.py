"""Loads and launches binaries through CUDA's driver. Triton's own launcher would need a C compiler."""

import ctypes
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tconv import memos, torch_api
from tconv.hardware.device import DeviceInfo
from tconv.launch import triton_api
from tconv.launch.launch import Launch
from tconv.launch.tensors import TensorSpec
from tconv.launch.triton_api import Image
from tconv.launch.triton_api.loader import Launcher

# As cuda.h numbers them.
_INVALID_CONTEXT, _MAX_DYNAMIC_SHARED_SIZE_BYTES = 201, 8

# By GPU and binary. None is ever unloaded, since a CUDA graph may point to it.
_functions: dict[tuple[int, str], ctypes.c_void_p] = {}


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


def launcher(launch: Launch, info: DeviceInfo, index: int, positions: Mapping[str, int]) -> Launcher:
    """Loads the binary on the current GPU. `positions` says where among a call's tensors each name lies."""
    run, image = _driver().cuLaunchKernelEx, triton_api.image(launch, info)
    pointers = [
        (at, positions[arg.name]) for at, arg in enumerate(image.arguments) if isinstance(arg, TensorSpec)
    ]
    # Each argument has 8 bytes, of which the driver reads as many as the binary declares.
    numbers = [0 if isinstance(arg, TensorSpec) else int.from_bytes(arg, "little") for arg in image.arguments]
    values = (ctypes.c_uint64 * len(numbers))(*numbers)
    places = (ctypes.c_void_p * len(values))(
        *(ctypes.addressof(values) + 8 * at for at in range(len(values)))
    )
    config = _LaunchConfig((launch.programs, 1, 1), (image.threads, 1, 1), image.shared_bytes)
    arguments = (ctypes.byref(config), _loaded(image, index), places, None)
    stream, filling = torch_api.raw_stream_getter(), threading.Lock()

    def run_with(tensors: Sequence[Any]) -> None:
        with filling:
            config.stream = stream(index)
            for at, position in pointers:
                values[at] = tensors[position].data_ptr()
            if result := run(*arguments):
                _recover(result, index, run, arguments)

    return run_with


@functools.cache
def _driver() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def _loaded(image: Image, index: int) -> ctypes.c_void_p:
    with memos.lock_for(image.hash):
        if (key := (index, image.hash)) not in _functions:
            driver, module, function = _driver(), ctypes.c_void_p(), ctypes.c_void_p()
            _call(index, driver.cuModuleLoadData, ctypes.byref(module), image.binary)
            _call(index, driver.cuModuleGetFunction, ctypes.byref(function), module, image.name.encode())
            _call(
                index, driver.cuFuncSetAttribute, function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, image.shared_bytes
            )
            _functions[key] = function
        return _functions[key]


def _call(index: int, function: Callable[..., int], *arguments: object) -> None:
    if result := function(*arguments):
        _recover(result, index, function, arguments)


def _recover(result: int, index: int, function: Callable[..., int], arguments: Sequence[object]) -> None:
    """A thread has no context until it calls CUDA's runtime, and torch may not have. Other failures raise."""
    driver = _driver()
    if result == _INVALID_CONTEXT:
        device, context = ctypes.c_int(), ctypes.c_void_p()
        result = (
            driver.cuDeviceGet(ctypes.byref(device), index)
            or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
            or driver.cuCtxSetCurrent(context)
            or function(*arguments)
        )
    if result:
        text = ctypes.c_char_p(b"")
        driver.cuGetErrorString(result, ctypes.byref(text))
        raise RuntimeError(f"CUDA error {result}: {(text.value or b'unknown').decode()}")
