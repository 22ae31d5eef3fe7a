"""Runs Triton's real driver and launcher against stand_in_libcuda.c, in a process of its own."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

STREAM = 0x5EED


def run(script: str, folder: Path) -> str:
    """Runs a Python script that begins with `activate()`, and returns its output."""
    library, source = folder / "libcuda.so.1", Path(__file__).with_name("stand_in_libcuda.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, source], check=True)
    (folder / "libcuda.so").symlink_to(library)
    paths = {"TRITON_LIBCUDA_PATH": str(folder), "LD_LIBRARY_PATH": str(folder), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, "-c", script],
        env={**os.environ, **paths},
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def activate() -> ctypes.CDLL:
    """Activates Triton's CUDA driver, with torch's view of GPU 0 filled in. Returns the library."""
    import torch
    import triton
    from triton.backends.nvidia.driver import CudaDriver

    driver = CudaDriver()
    driver.get_current_device = torch.cuda.current_device = lambda: 0
    driver.get_current_stream = lambda device: STREAM
    driver.get_device_capability = lambda device: (9, 0)
    triton.runtime.driver.set_active(driver)
    return ctypes.CDLL("libcuda.so.1")


def launch_counter(library: ctypes.CDLL) -> ctypes.c_int:
    return ctypes.c_int.in_dll(library, "launches")
