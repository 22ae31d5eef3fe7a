"""Keeps compilers and the interpreter apart: the interpreter rewrites `triton.language` while it runs."""

import contextlib
import os
import threading
from collections.abc import Iterator

import triton
import triton.language as tl
from triton.compiler.code_generator import ASTFunction
from triton.runtime.jit import DependenciesFinder, JITCallable

from tconv.launch.triton_api.environment import as_without_inductor
from tconv.launch.triton_api.patches import replaced

_lock = threading.Condition()
_compilers = 0
_mends = contextlib.ExitStack()
_update_hash = DependenciesFinder._update_hash


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Any number of threads may compile at once."""
    global _compilers
    with _lock:
        if not _compilers:
            _mends.enter_context(as_without_inductor())
        if not _compilers and triton.__version__.startswith(("3.6.", "3.7.")):
            stock = ASTFunction.deserialize
            _mends.enter_context(replaced(ASTFunction, "deserialize", lambda *a: _retyped(stock(*a))))
            _mends.enter_context(replaced(DependenciesFinder, "_update_hash", _hash_the_callee_first))
        _compilers += 1
    try:
        yield
    finally:
        with _lock:
            _compilers -= 1
            if not _compilers:
                _mends.close()
                _lock.notify_all()


@contextlib.contextmanager
def interpreting() -> Iterator[None]:
    """One thread, while none compiles."""
    with _lock:
        _lock.wait_for(lambda: not _compilers)
        yield


def _retyped(value: "tl.base_value") -> "tl.base_value":
    """Mends Triton 3.6, where a loop turns a nested tuple's constants into None.

    It fills in a tuple argument's elements without updating the types of the tuples around it.
    """
    if not isinstance(value, tl.tuple):
        return value
    items = [_retyped(item) for item in value]
    return tl.tuple(items, tl.tuple_type([item.type for item in items], value.type.fields))


def _hash_the_callee_first(finder: DependenciesFinder, callee: JITCallable) -> None:
    """Mends Triton 3.6, where a kernel's hash has a callee's global constants only if that was hashed before.

    A process that compiled its kernels in another order would miss their binaries.
    """
    hash(callee)
    _update_hash(finder, callee)


def _start_afresh() -> None:
    """The threads that were compiling do not exist in a child."""
    global _lock, _compilers
    _lock, _compilers = threading.Condition(), 0
    _mends.close()


# A fork waits for the launch in the interpreter, or the child's language would stay rewritten.
os.register_at_fork(
    before=lambda: _lock.acquire(), after_in_parent=lambda: _lock.release(), after_in_child=_start_afresh
)
