"""`install`: tconv's functions wherever a model looks for those of the causal-conv1d package."""

import collections
import contextlib
import functools
import gc
import importlib
import importlib.machinery
import importlib.metadata
import inspect
import logging
import sys
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from types import ModuleType
from typing import Any

from torch import nn

from tconv import memos, torch_api
from tconv.causal import adapted_layers, importers, package, transformers_models
from tconv.version import is_older

log = logging.getLogger("tconv")

_Globals = MutableMapping[str, Any]
_ABSENT: Any = object()
_NO_IMPORTERS = {*sys.stdlib_module_names, "torch", "tconv", package.NAME, package.EXTENSION} - {"__main__"}
_OF_MANY_MODELS = ("transformers", "transformers_modules")
"""Each file of these stands alone. In any other package, one module may count on what another has."""
_LOOKUPS = ("is_causal_conv1d_available", "lazy_load_kernel")
"""With these, some modeling files up to 5.14 look for the package only when a layer is built."""
_OLDEST_REAL = "1.2"
"""Before it, the package's functions took their arguments in another order."""


class _Replacements:
    """Changed entries of namespaces, with what they held before."""

    def __init__(self) -> None:
        self._changes: dict[tuple[int, str], tuple[_Globals, object, object]] = {}
        self._methods: list[tuple[type, str, object, object]] = []

    def has(self, names: _Globals, name: str) -> bool:
        change = self._changes.get((id(names), name))
        return change is not None and names.get(name) is change[2]

    def make(self, names: _Globals, name: str, value: object) -> None:
        before = self._changes[id(names), name][1] if self.has(names, name) else names.get(name, _ABSENT)
        self._changes[id(names), name] = names, before, value
        names[name] = value

    def make_method(self, owner: type, name: str, method: object) -> None:
        self._methods.append((owner, name, vars(owner)[name], method))
        setattr(owner, name, method)

    def undo(self) -> None:
        """Leaves alone what someone else has replaced since."""
        for (_, name), (names, before, _) in self._changes.items():
            if self.has(names, name) and before is _ABSENT:
                del names[name]
            elif self.has(names, name):
                names[name] = before
        self._changes.clear()
        while self._methods:
            owner, name, before, method = self._methods.pop()
            if vars(owner).get(name) is method:
                setattr(owner, name, before)


_offered, _reached = _Replacements(), _Replacements()
_withholders: list[None] = []
"""One for each block that is withholding the package. They may nest."""
_told: set[str] = set()
_given: dict[str, list[str]] = {}
"""For each module, the names that were None until `install`."""
_stepped_back: set[str] = set()
_guarded: set[type] = set()
_hooks = contextlib.ExitStack()


def install() -> None:
    """Has `import causal_conv1d` give tconv's functions, and the models that are imported already call them.

    It names each module that it cannot serve in a warning of the logger "tconv".
    """
    with memos.lock_for("install"):
        if not _withholders and not _offered.has(sys.modules, package.NAME):
            if version := _outdated_real_version():
                _tell(package.NAME, f"release {version} is installed, whose functions have other arguments")
                return
            _offer_the_package()
        if _Finder not in sys.meta_path:
            sys.meta_path.insert(0, _Finder)
            _hooks.enter_context(nn.modules.module.register_module_module_registration_hook(_notice))
        _reach_loaded_modules()


def uninstall() -> None:
    """Undoes `install`. Other code that has imported a function meanwhile keeps it."""
    with memos.lock_for("install"):
        if _Finder in sys.meta_path:
            sys.meta_path.remove(_Finder)
        _reached.undo()
        _withdraw_the_package()
        _hooks.close()
        for notes in (_told, _given, _stepped_back, _guarded):
            notes.clear()


def would_serve(layer: object) -> bool:
    """Whether `install` is yet to be called, and the layer's class is written to use the package."""
    names = getattr(sys.modules.get(type(layer).__module__), "__dict__", {})
    return _Finder not in sys.meta_path and "causal_conv1d_fn" in names


def _tell(title: str, reason: str) -> None:
    """Not by `warnings`, which may be set to raise, and would then fail a model's import."""
    if title not in _told:
        _told.add(title)
        log.warning("tconv.causal.install() may leave %s without tconv's kernels: %s", title, reason)


# The package.


def _outdated_real_version() -> str | None:
    try:
        version = importlib.metadata.version(package.NAME)
    except importlib.metadata.PackageNotFoundError:
        return None
    return version if version and is_older(version, _OLDEST_REAL) else None


def _offer_the_package() -> None:
    for name, module in package.MODULES.items():
        if name != package.EXTENSION or not _has_real_extension():
            _offered.make(sys.modules, name, module)
    _have_transformers_look_again()


def _withdraw_the_package() -> None:
    _offered.undo()
    _have_transformers_look_again()


def _has_real_extension() -> bool:
    try:
        importlib.import_module(package.EXTENSION)
    except (ImportError, OSError):  # As when it was built for another torch.
        return False
    return True


def _have_transformers_look_again() -> None:
    probe = getattr(sys.modules.get("transformers.utils.import_utils"), "is_causal_conv1d_available", None)
    if forget := getattr(probe, "cache_clear", None):
        forget()


@contextlib.contextmanager
def _withheld() -> Iterator[None]:
    """transformers' models choose their paths as they would without `install`, and are reached afterwards.

    Up to 5.14, the package would switch a model to another forward pass, which may not export or
    have every gradient. Later ones would keep its functions in a closure, out of `uninstall`'s reach.
    """
    with memos.lock_for("install"):
        _withholders.append(None)
        _withdraw_the_package()
    try:
        yield
    finally:
        with memos.lock_for("install"):
            _withholders.pop()
            if _Finder in sys.meta_path and not _withholders:
                install()


class _Finder:
    """Finds the package's metadata, and the modeling files that are imported after `install`."""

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

    @staticmethod
    def find_distributions(context: object = None) -> list[importlib.metadata.Distribution]:
        """Only by name, so that no list of what is installed has it."""
        is_asked = (getattr(context, "name", None) or "").lower().replace("-", "_") == package.NAME
        return [package.OfferedDistribution()] if is_asked and _offered.has(sys.modules, package.NAME) else []


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        with _withheld():
            super().exec_module(module)


# The modules that are loaded.


def _reach_loaded_modules() -> None:
    groups = collections.defaultdict(list)
    for title, module in list(sys.modules.items()):
        top = title.partition(".")[0]
        if top not in _NO_IMPORTERS and title not in _stepped_back and issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")  # `vars` would load a lazy module.
            groups[title if top in _OF_MANY_MODELS else top].append((title, names))
    for group in groups.values():
        _reach_importers(group)
        for title, names in group:
            _reach_modeling_file(title, names)


def _reach_importers(group: Sequence[tuple[str, _Globals]]) -> None:
    reaches = [importers.reach_into(names) for _, names in group]
    obstacle = next((reach.obstacle for reach in reaches if reach.obstacle), None)
    for (title, names), reach in zip(group, reaches, strict=True):
        if obstacle and (reach.changes or reach.obstacle):
            _tell(title, obstacle)
            continue
        if given := [name for name in reach.changes if names[name] is None]:
            _given[title] = given
            _guard_layers_of(title, names)
        for name, value in reach.changes.items():
            _reached.make(names, name, value)
        if reach.shortfall:
            _tell(title, reach.shortfall)


def _reach_modeling_file(title: str, names: _Globals) -> None:
    for name, place, key in transformers_models.defined_in(title, names):
        if not _reached.has(place, key):
            if replacement := transformers_models.adapted(name, names[name]):
                _reached.make(place, key, replacement)
            else:
                _tell(title, f"its {name} has parameters that tconv does not know")
    for name in _LOOKUPS if transformers_models.is_modeling_file(title) else ():
        if name in names and not _reached.has(names, name):
            _reached.make(names, name, functools.partial(_look_up, title, names[name]))


def _look_up(title: str, look: Callable[..., object], *kernel: Any, **named: Any) -> object:
    if kernel and kernel[0] != "causal-conv1d":
        return look(*kernel, **named)
    with _withheld():
        found = look(*kernel, **named)
        _tell(title, "it calls the package only in another forward pass, which install() does not switch on")
    return found


# The layers that the package's path would not do for.


def _notice(layer: nn.Module, name: str, part: nn.Module | None) -> None:
    """Meets each layer as it is built, and so those of the modules that are imported after `install`."""
    for base in type(layer).__mro__:
        is_new = base not in _guarded and base.__module__.partition(".")[0] not in _NO_IMPORTERS
        if is_new and importers.served_names(getattr(sys.modules.get(base.__module__), "__dict__", {})):
            _guard(base)
    if not _guarded.isdisjoint(type(layer).__mro__):
        adapted_layers.note([layer])


def _guard_layers_of(title: str, names: _Globals) -> None:
    classes = [
        value for value in list(names.values()) if issubclass(type(value), type) and value.__module__ == title
    ]
    if layers := tuple(cls for cls in classes if issubclass(cls, nn.Module)):
        for layer in layers:
            _guard(layer)
        adapted_layers.note(referrer for referrer in gc.get_referrers(*layers) if type(referrer) in layers)


def _guard(layer: type) -> None:
    if layer not in _guarded and inspect.isfunction(forward := vars(layer).get("forward")):
        title = layer.__module__
        guarded = adapted_layers.guarded(forward, lambda reason: _step_back(title, reason))
        _reached.make_method(layer, "forward", guarded)
    _guarded.add(layer)


@torch_api.runs_when_traced
def _step_back(title: str, reason: str) -> bool:
    """Takes the package from a module until `uninstall`. Were that for one call, a checkpoint's two runs, or
    two threads, could take different paths.
    """
    with memos.lock_for("install"):
        if title in _stepped_back:
            return True
        _stepped_back.add(title)
        names = vars(sys.modules[title])
        served = importers.served_names(names)
        if optional := _given.get(title) or (list(served) if all(served.values()) else []):
            for name in optional:
                _reached.make(names, name, None)
            log.warning("tconv.causal.install() leaves %s without tconv's kernels: %s", title, reason)
        else:
            message = "tconv.causal.install() cannot take %s off its path for causal-conv1d, though %s"
            log.warning(message, title, reason)
    return True
