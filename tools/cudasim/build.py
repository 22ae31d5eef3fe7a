"""Compiles the native parts, and says what a machine lacks for that."""

import contextlib
import importlib.util
import os
import platform
import zlib
from importlib import metadata
from pathlib import Path

from tools.cudasim.files import Files
from tools.ptxrun import BuildError, require_core, toolchain

_DEVICE, _ATEN = (Path(__file__).with_name(name) for name in ("device", "aten"))


def home() -> Path:
    """The folder for what is compiled."""
    return Path(os.environ.get("CUDASIM_HOME") or Path.home() / ".cache" / "cudasim").resolve()


def obstacle() -> str | None:
    """Why the simulator cannot be built here, or None."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return "cudasim needs Linux on x86-64"
    if not (_found("torch", "lib/libtorch_cuda.so") and _runtime_headers()):
        return "cudasim needs a build of torch for CUDA 13, as PyPI has"
    if not _tritons_headers():
        return "cudasim needs Triton"
    return f"cudasim {fault}" if (fault := toolchain.gxx_fault()) else None


def everything() -> Files:
    if reason := obstacle():
        raise BuildError(reason)
    (torch,) = _found("torch", "lib")
    (operators,) = _found("torchgen", "packaged/ATen/native/native_functions.yaml")
    includes = [f"-I{folder}" for folder in (*_runtime_headers(), *_tritons_headers())]
    as_driver = ["-O1", "-Wl,-soname,libcuda.so.1", "-Wl,-Bsymbolic-functions"]
    with_torch = ["-O0", f"-I{_DEVICE}", f"-I{torch.with_name('include')}", f"-L{torch}"]
    with_torch += ["-lc10", "-lc10_cuda", "-ltorch_cpu", "-ltorch_cuda"]
    context = metadata.version("torch"), (_DEVICE / "device.h").read_text()
    device = toolchain.library("libcuda.so.1", _DEVICE, [*as_driver, *includes], home(), context)
    aten = toolchain.library("aten.so", _ATEN, [*with_torch, *includes], home(), context)
    return Files(*map(str, (device, aten, require_core(), operators)))


def cuda_home(driver: Path) -> Path:
    """A folder that passes for CUDA's toolkit, as far as AOTInductor needs one. It has no nvcc."""
    (headers,) = _runtime_headers()
    folder = driver.with_name(f"toolkit-{zlib.crc32(bytes(headers)):x}")
    links = {"include": headers, "lib64/libcuda.so": driver}
    links["lib64/libcudart.so"] = headers.with_name("lib") / "libcudart.so.13"
    (folder / "lib64").mkdir(parents=True, exist_ok=True)
    for name, target in links.items():
        with contextlib.suppress(FileExistsError):
            (folder / name).symlink_to(target)
    return folder


def _runtime_headers() -> list[Path]:
    """Those of the runtime that torch was built for."""
    return [path.parent for path in _found("nvidia", "cu13/include/cuda_runtime_api.h")]


def _tritons_headers() -> list[Path]:
    """They have `crt/`, which the runtime's lack."""
    return _found("triton", "backends/nvidia/include")


def _found(package: str, pattern: str) -> list[Path]:
    spec = importlib.util.find_spec(package)
    folders = (spec and spec.submodule_search_locations) or []
    return [path for folder in folders for path in Path(folder).glob(pattern)]
