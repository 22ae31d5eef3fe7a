"""`install`: tconv's functions wherever a model looks for those of the causal-conv1d package."""

import importlib.machinery
import importlib.util
import sys
from collections.abc import MutableMapping, Sequence
from types import ModuleType
from typing import Any

from tconv import memos
from tconv.causal import functions, transformers_models

_PACKAGE = "causal_conv1d"
_VERSION = "1.6.1"
"""That of the package whose rules the functions follow."""
_MODULES = {
    _PACKAGE: ("causal_conv1d_fn", "causal_conv1d_update"),
    f"{_PACKAGE}.causal_conv1d_interface": ("causal_conv1d_fn", "causal_conv1d_update"),
    f"{_PACKAGE}.causal_conv1d_varlen": ("causal_conv1d_varlen_states",),
    f"{_PACKAGE}.cpp_functions": (
        "causal_conv1d_fwd_function",
        "causal_conv1d_bwd_function",
        "causal_conv1d_update_function",
    ),
}
_IMPORTERS = ("mamba_ssm", "fla")
"""These import the functions by name, and have None in their place if the package is missing."""
_IMPORTED_AS = {name + end: name for own in _MODULES.values() for name in own for end in ("", "_cuda")}
_ABSENT: Any = object()


class _Replacements:
    """Changed entries of namespaces, with what they held before."""

    def __init__(self) -> None:
        self._changes: dict[tuple[int, str], tuple[MutableMapping[str, Any], object, object]] = {}

    def has(self, names: MutableMapping[str, Any], name: str) -> bool:
        change = self._changes.get((id(names), name))
        return change is not None and names.get(name) is change[2]

    def make(self, names: MutableMapping[str, Any], name: str, value: object) -> None:
        self._changes[id(names), name] = names, names.get(name, _ABSENT), value
        names[name] = value

    def undo(self) -> None:
        """Leaves alone what someone else has replaced since."""
        for (_, name), (names, before, _) in self._changes.items():
            if self.has(names, name) and before is _ABSENT:
                del names[name]
            elif self.has(names, name):
                names[name] = before
        self._changes.clear()


_offered, _reached = _Replacements(), _Replacements()
_loading: list[ModuleType] = []
"""The modeling files that are being imported. One may import another."""


def install() -> None:
    """Has `import causal_conv1d` give tconv's functions, and transformers' models call them.

    It also reaches transformers, mamba_ssm and flash-linear-attention if they are imported already.
    """
    with memos.lock_for("install"):
        if not _loading:
            _offer_the_package()
        _reach_loaded_modules()
        if _Finder not in sys.meta_path:
            sys.meta_path.insert(0, _Finder)


def uninstall() -> None:
    """Undoes `install`. Other code that has imported a function meanwhile keeps it."""
    with memos.lock_for("install"):
        if _Finder in sys.meta_path:
            sys.meta_path.remove(_Finder)
        _reached.undo()
        _offered.undo()


def _offer_the_package() -> None:
    if _offered.has(sys.modules, _PACKAGE):
        return
    for name, members in _MODULES.items():
        module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None, is_package=True))
        vars(module).update({member: getattr(functions, member) for member in members}, __version__=_VERSION)
        _offered.make(sys.modules, name, module)
        if name != _PACKAGE:
            setattr(sys.modules[_PACKAGE], name.partition(".")[2], module)


def _reach_loaded_modules() -> None:
    for title, module in list(sys.modules.items()):
        names = getattr(module, "__dict__", {}) if title.startswith(("transformers.", *_IMPORTERS)) else {}
        if transformers_models.is_modeling_file(title):
            for name, adapt in transformers_models.ADAPTERS.items():
                if callable(names.get(name)) and not _reached.has(names, name):
                    _reached.make(names, name, adapt(names[name]))
        elif title.partition(".")[0] in _IMPORTERS:
            for name in _IMPORTED_AS.keys() & names.keys():
                if names[name] is None or getattr(names[name], "__module__", None) in _MODULES:
                    _reached.make(names, name, getattr(functions, _IMPORTED_AS[name]))


class _Finder:
    """Reaches the modeling files that are imported after `install`."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if not transformers_models.is_modeling_file(name):
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path, target)
        if spec and spec.origin and type(spec.loader) is importlib.machinery.SourceFileLoader:
            spec.loader = _Loader(name, spec.origin)
        return spec


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        """Withholds the package: the file would keep it in a closure, out of `uninstall`'s reach."""
        with memos.lock_for("install"):
            _loading.append(module)
            _offered.undo()
        try:
            super().exec_module(module)
        finally:
            with memos.lock_for("install"):
                _loading.remove(module)
                if _Finder in sys.meta_path:
                    install()
