"""Starts a command in the environment that gives its Python processes the simulated GPU."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from tools.cudasim import build
from tools.cudasim.files import VARIABLE
from tools.ptxrun import BuildError


def environment() -> dict[str, str]:
    """This process's, with the simulator added. Compiles that if need be, and so may raise BuildError."""
    files, variables = build.everything(), dict(os.environ)
    driver = Path(files.device).parent
    for name, first in {
        "PYTHONPATH": Path(__file__).with_name("startup"),
        "LD_LIBRARY_PATH": driver,
        "PATH": Path(sys.executable).parent,
    }.items():
        variables[name] = os.pathsep.join(filter(None, [str(first), variables.get(name)]))
    variables |= {VARIABLE: os.pathsep.join(files), "TRITON_LIBCUDA_PATH": str(driver)}
    variables.pop("TRITON_DISABLE_LINE_INFO", None)
    defaults = {
        # What simulated times have decided should not lie among a real GPU's results.
        "TCONV_CACHE": str(build.home() / "tconv"),
        "TORCHINDUCTOR_CACHE_DIR": str(build.home() / "inductor"),
        "CUDA_HOME": str(build.cuda_home(Path(files.device))),
        # Inductor's tuner repeats a kernel for so many of the device's milliseconds, which here take minutes.
        "TORCHINDUCTOR_DEFAULT_AUTOTUNE_WARMUP": "1",
        "TORCHINDUCTOR_DEFAULT_AUTOTUNE_REP": "1",
    }
    return defaults | variables


def execute(words: Sequence[str]) -> NoReturn:
    """Replaces this process with a command on the simulator, or exits with the reason why not."""
    try:
        os.execvpe(words[0], list(words), environment())
    except BuildError as error:
        sys.exit(str(error))
    except OSError as error:
        sys.exit(f"cudasim cannot run {words[0]}: {error.strerror}")


def restart() -> NoReturn:
    """Starts this program again, on the simulator."""
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # That may be how a real GPU was left out.
    execute([sys.executable, *sys.orig_argv[1:]])
