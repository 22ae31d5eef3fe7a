"""Guard zones round the tensors that an unchecked kernel writes, so that a stray store lands in no other."""

import torch
from torch import Tensor

from tconv.errors import MismatchError
from tconv.launch.layout import Layout
from tconv.launch.sizes import Shape

# Longer than a tile that overshoots its tensor, and a multiple of every alignment.
_ZONE_BYTES = 2**20
# On a CPU every access is checked anyway, and a longer zone would start threads that a forked child lacks.
_CPU_ZONE_BYTES = 2**14


class Guards:
    """Allocates tensors with a zone before and after each, and finds out whether the zones were written."""

    def __init__(self, pattern: int = 0xA5) -> None:
        """`pattern` is the byte that fills the zones."""
        self._zones: list[Tensor] = []
        self._pattern = pattern

    def allocate(
        self, like: Tensor, shape: Shape, strides: Shape, *, dtype: torch.dtype | None = None
    ) -> Tensor:
        """Takes the arguments of `Tensor.new_empty_strided`."""
        dtype, device = dtype or like.dtype, like.device
        size = Layout(strides).span(shape) * dtype.itemsize
        zone = _CPU_ZONE_BYTES if device.type == "cpu" else _ZONE_BYTES
        memory = torch.empty(size + 2 * zone, dtype=torch.uint8, device=device)
        before, inside, after = memory.split([zone, size, zone])
        self._zones += [before.fill_(self._pattern), after.fill_(self._pattern)]
        return inside.view(dtype).as_strided(shape, strides)

    def require_intact(self) -> None:
        """Raises MismatchError after a stray store. Lets go of the tensors."""
        zones, self._zones = self._zones, []
        if any((zone != self._pattern).any() for zone in zones):
            raise MismatchError("it writes outside its tensors")
