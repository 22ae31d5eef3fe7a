"""The terms of the batch norms round a layer, for a thread's own channels.

They are loaded a column at a time. Loaded as one tensor, a row would be spread over several threads.
"""

import triton
import triton.language as tl

from tconv.ops.conv.kernels.common.norms import MomentsGradient, Norm, gradient_terms, norm_terms
from tconv.ops.conv.kernels.stencil.registers import join_columns


@triton.jit
def load_norm(norm: Norm, group: tl.tensor, VECTOR: tl.constexpr) -> tl.tuple:
    """`norm_terms` of the VECTOR channels from `group` on."""
    columns: tl.tuple = ()
    for column in tl.static_range(VECTOR):
        columns += (norm_terms(norm, group + column, True),)
    return _joined(columns)


@triton.jit
def load_moments_gradient(gradient: MomentsGradient, group: tl.tensor, VECTOR: tl.constexpr) -> tl.tuple:
    """Their `gradient_terms`."""
    columns: tl.tuple = ()
    for column in tl.static_range(VECTOR):
        columns += (gradient_terms(gradient, group + column, True),)
    return _joined(columns)


@triton.jit
def _joined(columns: tl.tuple) -> tl.tuple:
    terms: tl.tuple = ()
    for term in tl.static_range(len(columns[0])):
        values: tl.tuple = ()
        for column in tl.static_range(len(columns)):
            values += (columns[column][term],)
        terms += (join_columns(values),)
    return terms
