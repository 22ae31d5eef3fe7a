"""The reference functions of the causal-conv1d package, against which other projects test their kernels.

They run PyTorch's operators on every device, so they share no kernel with the functions under test.
"""

from torch import Tensor

from tconv.ops.causal import checks, reference


def causal_conv1d_ref(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
    seq_idx: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    given, has_final = (
        reference.Sequences(x, weight, bias, seq_idx, None, initial_states),
        bool(return_final_states),
    )
    checks.require_sequences(given, has_final)
    y, final = reference.forward(given, checks.activation_of(activation), has_final)
    if final is None:
        return y
    return y, final if final_states_out is None else final_states_out.copy_(final)


def causal_conv1d_update_ref(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
) -> Tensor:
    tensors = (x.unsqueeze(2) if x.dim() == 2 else x, conv_state, weight, bias, cache_seqlens, None)
    checks.require_step(*tensors)
    y = reference.update(*tensors, checks.activation_of(activation))
    return y.squeeze(2) if x.dim() == 2 else y


def causal_conv1d_varlen_states_ref(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    checks.require_tokens(x, state_len)
    row = x.t().unsqueeze(0)
    checks.require_bounds(row, cu_seqlens)
    return reference.last_tokens(row, cu_seqlens, state_len)
