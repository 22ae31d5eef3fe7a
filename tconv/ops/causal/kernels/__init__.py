"""The families of short filters along sequences. Importing this package imports Triton."""

from tconv.launch.family import Family
from tconv.ops.causal.kernels import backward, causal, states

FAMILIES: tuple[Family, ...] = (causal.FAMILY, backward.FAMILY, states.UPDATE_FAMILY, states.STATES_FAMILY)
