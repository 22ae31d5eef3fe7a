"""Every use of Triton beyond its language. Much of it is private API, written against 3.6 to 3.9."""

from tconv.launch.triton_api.compiler import (
    binaries,
    cache_folder,
    compile_launch,
    disassemble,
    precompile,
    registers,
    run_time_arguments,
    specialisation,
)
from tconv.launch.triton_api.images import Image, image
from tconv.launch.triton_api.interpreter import interpret
from tconv.launch.triton_api.loader import launcher

__all__ = [
    "Image",
    "binaries",
    "cache_folder",
    "compile_launch",
    "disassemble",
    "image",
    "interpret",
    "launcher",
    "precompile",
    "registers",
    "run_time_arguments",
    "specialisation",
]
