"""The modules and the metadata that `install` offers under the names of the causal-conv1d package."""

import importlib.machinery
import importlib.metadata
import importlib.util
import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from tconv.causal import functions, references

NAME, EXTENSION = "causal_conv1d", "causal_conv1d_cuda"
VERSION = "1.7.0"
"""That of the package whose rules the functions follow."""


class CausalConv1dFn:
    """Some code applies the package's autograd Function itself."""

    apply = staticmethod(functions.causal_conv1d_fn)


class OfferedDistribution(importlib.metadata.Distribution):
    """Code that finds the package may go on to ask for its version."""

    def read_text(self, filename: str) -> str | None:
        return (
            f"Metadata-Version: 2.1\nName: {NAME}\nVersion: {VERSION}\n" if filename == "METADATA" else None
        )

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent / path


def _module(name: str, *members: Callable[..., object], **others: object) -> ModuleType:
    module = importlib.util.module_from_spec(
        importlib.machinery.ModuleSpec(name, None, is_package=name == NAME)
    )
    vars(module).update({item.__name__: item for item in members}, **others)
    return module


_USUAL = (functions.causal_conv1d_fn, functions.causal_conv1d_update)
_LOW_LEVEL = (
    functions.causal_conv1d_fwd_function,
    functions.causal_conv1d_bwd_function,
    functions.causal_conv1d_update_function,
)
_PARTS = [
    _module(
        f"{NAME}.causal_conv1d_interface",
        *_USUAL,
        *_LOW_LEVEL,
        CausalConv1dFn,
        references.causal_conv1d_ref,
        references.causal_conv1d_update_ref,
    ),
    _module(
        f"{NAME}.causal_conv1d_varlen",
        functions.causal_conv1d_varlen_states,
        references.causal_conv1d_varlen_states_ref,
    ),
    _module(f"{NAME}.cpp_functions", *_LOW_LEVEL, LIBRARY_NAME="DaoAILab"),
]
_ROOT = _module(
    NAME, *_USUAL, __version__=VERSION, **{module.__name__.partition(".")[2]: module for module in _PARTS}
)
# mamba_ssm 1.2 to 2.2.4 calls the extension itself, with the arguments that these functions have today.
_EXTENSION = _module(
    EXTENSION,
    causal_conv1d_fwd=functions.causal_conv1d_fwd_function,
    causal_conv1d_bwd=functions.causal_conv1d_bwd_function,
    causal_conv1d_update=functions.causal_conv1d_update_function,
)
MODULES = {module.__name__: module for module in (_ROOT, *_PARTS, _EXTENSION)}


def member(path: str) -> object:
    """What a dotted name stands for in these modules, or None."""
    module, _, name = path.rpartition(".")
    return MODULES.get(path) or getattr(MODULES.get(module), name, None)


def is_within(path: str) -> bool:
    return path.partition(".")[0] in (NAME, EXTENSION)
