"""Tells a kernel's calls apart: by their keys, and by the binaries that Triton would compile for them."""

from collections.abc import Mapping, Sequence
from typing import Any

import triton
from torch import Tensor

from tconv.cache.store import digest
from tconv.launch.triton_api.binding import binder
from tconv.memos import SCALARS
from tconv.ops.user_kernel import source

Specialization = tuple[object, ...]


class Calls:
    def __init__(self, function: source.Jitted, keys: Sequence[str]) -> None:
        layers = list(source.layers_of(function))
        jitted = next((layer for layer in layers if isinstance(layer, triton.JITFunction)), None)
        self._is_interpreted, jitted = jitted is None, jitted or triton.JITFunction(layers[-1])
        self.inner = source.beneath_heuristics(function)
        self.heuristics = [
            pair for layer in layers[: layers.index(self.inner)] for pair in layer.values.items()
        ]
        self._names, self._keys = function.arg_names, [key for key in keys if key in jitted.arg_names]
        self._bind, self._bind_computed = binder(jitted), binder(jitted, dict(self.heuristics))
        constants = {param.name for param in jitted.params if param.is_constexpr}
        self._computes_constants = constants.issuperset(dict(self.heuristics))

    def describe(
        self, arguments: Sequence[object], keywords: Mapping[str, object]
    ) -> tuple[Specialization, int | None, tuple[object, ...]]:
        """What a call's own arguments specialize on, its device, and the values of its keys."""
        named, specialization, options = self._bind(*arguments, **keywords)
        if options:
            specialization.append(("options", str(options)))
        device = None
        for value in named.values():
            if isinstance(value, Tensor):
                device = value.get_device()
                break
        keys = [key if type(key := named[name]) in SCALARS else source.text_of(key) for name in self._keys]
        # The interpreter takes constants that have no hash.
        return (
            (name_of(*specialization),) if self._is_interpreted else tuple(specialization),
            device,
            tuple(keys),
        )

    def named(self, arguments: Sequence[object], keywords: Mapping[str, object]) -> dict[str, Any]:
        return dict(zip(self._names, arguments), **keywords)  # noqa: B905 (the keyword is slow)

    def computed(
        self, named: dict[str, Any], config: Mapping[str, object]
    ) -> tuple[dict[str, object] | None, Specialization]:
        """The heuristics' values for these arguments, which it adds to, and what those specialize on.

        If one fails there are none. It may need a config's hook to run first, and else the launch raises.
        """
        values = {}
        named |= config
        try:
            for name, heuristic in self.heuristics:
                named[name] = values[name] = heuristic(named)
            if self._computes_constants:
                return values, tuple(values.values())
            _, specialization, options = self._bind_computed(**values)
        except Exception:
            return None, ()
        return values, (*specialization, str(options))


def name_of(*specializations: Specialization) -> str:
    """The same in every process."""
    return digest(map(source.text_of, specializations))
