"""Each Python process of `tconv run` imports this at its start, since the folder is on PYTHONPATH.

It imports neither torch nor Triton: a program may first set variables that they read. It watches the import
statements until the program has both, and then adopts.
"""

import builtins
import importlib
import os
import sys
from types import ModuleType
from typing import Any

_PACKAGES = ("torch", "triton", "tconv")
_import = builtins.__import__
_is_due = True


def _watching_import(*arguments: Any, **keywords: Any) -> ModuleType:
    module = _import(*arguments, **keywords)
    if _is_due and "torch" in sys.modules and "triton" in sys.modules and _is_programs_own():
        _adopt()
    return module


def _is_programs_own() -> bool:
    """Whether the statement is none of those packages', and none of their modules is half imported."""
    if _is_theirs(str(sys._getframe(2).f_globals.get("__name__"))):
        return False
    modules = (module for name, module in list(sys.modules.items()) if _is_theirs(name))
    specs = (getattr(module, "__dict__", {}).get("__spec__") for module in modules)
    return not any(getattr(spec, "_initializing", False) for spec in specs)


def _is_theirs(module: str) -> bool:
    return module.partition(".")[0] in _PACKAGES


def _adopt() -> None:
    global _is_due
    _is_due = False
    if builtins.__import__ is _watching_import:
        builtins.__import__ = _import
    try:
        importlib.import_module("tconv.adoption.hooks").install_for_run()
    except Exception as error:  # The program may start another Python, which lacks tconv.
        print(f"tconv: no kernel is adopted in process {os.getpid()}: {error}", file=sys.stderr)


def _import_the_hidden_one() -> None:
    """This module takes the name of any that the machine or the user has."""
    folder, own = os.path.dirname(__file__), sys.modules.pop(__name__)  # noqa: PTH120 (pathlib is slow to import)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    try:
        importlib.import_module(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)


if __name__ == "sitecustomize":
    # A warning at an import then names the importer: Python passes over frames with these two words.
    _watching_import.__code__ = _watching_import.__code__.replace(
        co_filename="<tconv's importlib _bootstrap>"
    )
    builtins.__import__ = _watching_import
    _import_the_hidden_one()
