"""A kernel launch as plain data, so that one description is compiled, interpreted and estimated."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tconv.launch.tensors import TensorSpec
from tconv.launch.traffic import Traffic

if TYPE_CHECKING:
    from triton import JITFunction


class Dynamic:
    """A number that the kernel gets at run time. Every other scalar is compiled in.

    The compiler learns its type and a power of two that divides it, and nothing else. So a new
    batch size or length reuses the binary, where Triton's JIT would specialise on 1 and on 16.
    """

    __slots__ = ("multiple_of", "type", "value")

    def __init__(self, value: float, type: str = "i32", multiple_of: int = 1) -> None:
        self.value, self.type, self.multiple_of = value, type, multiple_of


class Launch(NamedTuple):
    """One kernel on a grid of one axis, the only one that CUDA lets pass 65,535."""

    kernel: "JITFunction"
    programs: int
    arguments: Mapping[str, object]
    """By the names of the kernel's parameters: tensors, `Dynamic`s, constants, and tuples of these.

    A tensor lies at most one tuple deep. The launch may store to it unless its access is "read".
    """
    warps: int
    stages: int = 1
    trips: float = 0
    """For estimates: the mean trip count of the kernel's loop. It has at most one, guards apart."""
    dot_multiply_adds: float = 0
    """For estimates: the work of `tl.dot` in one trip of one program, padding included."""
    guarded: bool = False
    """For estimates: the kernel ends in loops that only a NaN reaches."""
    traffic: Callable[[], Traffic] | None = None
    """For estimates: that of the whole grid, if it does more than move each tensor once, coalesced."""

    @property
    def ordered(self) -> tuple[object, ...]:
        """The arguments in the order of the kernel's parameters."""
        names = self.kernel.arg_names
        if unmatched := self.arguments.keys() ^ set(names):
            raise TypeError(
                f"the arguments and parameters of {self.kernel.__name__} differ in {sorted(unmatched)}"
            )
        return tuple(self.arguments[name] for name in names)

    @property
    def tensors(self) -> list[TensorSpec]:
        """Each once."""
        groups = (arg if isinstance(arg, tuple) else () for arg in self.ordered)
        items = (item for group in groups for item in ([group] if isinstance(group, TensorSpec) else group))
        return list(dict.fromkeys(item for item in items if isinstance(item, TensorSpec)))


def has_dots(launches: Sequence[Launch]) -> bool:
    return any(launch.dot_multiply_adds for launch in launches)
