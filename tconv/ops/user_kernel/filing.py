"""The keys of a call: that of its entry, and that of Triton's own `cache`."""

import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import triton
from torch import Tensor

from tconv.cache.store import digest
from tconv.errors import ArgumentError
from tconv.launch.sizes import next_power_of_2
from tconv.launch.tensors import dtype_name
from tconv.ops.user_kernel import source
from tconv.ops.user_kernel.arguments import tensors_in
from tconv.ops.user_kernel.keys import KernelBucket, KernelIdentity, KernelKey
from tconv.ops.user_kernel.space import stored_form
from tconv.ops.user_kernel.spec import AutotuneSpec


class Searches:
    """Keeps the latest hash of a kernel's configs, which for a large product takes long."""

    def __init__(self) -> None:
        self._latest: tuple[AutotuneSpec | None, list[triton.Config], str] = (None, [], "")

    def digest_of(self, spec: AutotuneSpec, configs: Sequence[triton.Config]) -> str:
        latest = self._latest
        if latest[:2] != (spec, list(configs)):
            texts = sorted(str(sorted(stored_form(config).items())) for config in configs)
            hooks = {source.fingerprint(config.pre_hook) for config in configs}
            heuristics = [function for _, function in source.heuristics_of(spec.function)]
            rules = (spec.reference, spec.pre_hook, *heuristics, spec.rtol, spec.atol, spec.trials)
            search = digest([texts, sorted(hooks), *map(source.fingerprint, rules)])
            self._latest = latest = (spec, list(configs), search)
        return latest[2]


def key_of(spec: AutotuneSpec, named: Mapping[str, object], search: str) -> KernelKey:
    parameters = {name: named.get(name) for name in spec.function.arg_names}
    functions = [name for name, value in named.items() if source.is_jitted(value)]
    exact = [name for name in dict.fromkeys([*spec.keys, *functions]) if name not in spec.bucket]
    identity = KernelIdentity(
        spec.name,
        digest(source.code_of(spec.function)),
        tuple(f"{name}={source.text_of(named.get(name))}" for name in exact),
        tuple(f"{name}={dtype_name(tensor.dtype)}" for name, tensor in tensors_in(parameters).items()),
        tuple(spec.bucket),
    )
    sizes = tuple(_rounded(name, named.get(name)) for name in spec.bucket)
    return KernelKey(identity, KernelBucket(sizes, search))


def tritons_key(spec: AutotuneSpec, named: Mapping[str, Any]) -> tuple[object, ...]:
    """But that a bucket is rounded, and that no tensor is kept alive."""

    def value_of(name: str) -> object:
        if name in spec.bucket:
            return _rounded(name, named[name])
        is_fit = isinstance(named[name], Hashable) and not isinstance(named[name], Tensor)
        return named[name] if is_fit else source.text_of(named[name])

    given = [value for name, value in named.items() if name in spec.function.arg_names]
    values = [value_of(name) for name in spec.keys if name in named]
    return (*values, *(str(value.dtype) for value in given if hasattr(value, "dtype")))


def _rounded(name: str, value: Any) -> int:
    if not hasattr(value, "__index__") or isinstance(value, Tensor):
        raise ArgumentError(f"{name} is in bucket, so it must be a whole number, not {source.text_of(value)}")
    return next_power_of_2(min(operator.index(value), 2**62))
