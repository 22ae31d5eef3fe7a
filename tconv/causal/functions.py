"""The functions of the causal-conv1d package, with its names and its arguments."""

from collections.abc import Sequence

from torch import Tensor

from tconv import memos
from tconv.causal import routes
from tconv.errors import ArgumentError
from tconv.ops.causal import checks
from tconv.ops.causal.reference import Sequences


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
    *,
    cu_seqlens: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Filters x, [batch, channels, tokens], with a weight of [channels, width] whose last tap is the present.

    `seq_idx` or `cu_seqlens` keeps packed sequences apart. States are [sequences, channels, width - 1].
    With `return_final_states`, the result is the output and those states.
    """
    states = {"initial_states": initial_states, "final_states_out": final_states_out}
    checks.require_types(
        {"x": x, "weight": weight}, {"bias": bias, "seq_idx": seq_idx, "cu_seqlens": cu_seqlens, **states}
    )
    has_final = bool(return_final_states) or final_states_out is not None
    if seq_idx is not None:  # transformers may give one packing in both forms.
        checks.require_bounds(x, cu_seqlens)
        cu_seqlens = None
    given = Sequences(x, weight, bias, seq_idx, cu_seqlens, initial_states)
    if final_states_out is not None:
        checks.require_sequences(given, has_final)
        checks.require_states("final_states_out", final_states_out, given)
    y, final = routes.convolve(given, checks.activation_of(activation), has_final)
    if final is None:
        return y
    final = final if final_states_out is None else final_states_out.copy_(final)
    return (y, final) if return_final_states else y


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """Decodes x, [batch, channels] or [batch, channels, tokens], and adds it to `conv_state` in place.

    With `cache_seqlens` the state is a ring. `conv_state_indices` picks each sample's row of it.
    Samples that name one row all read it as it was, and the last of them writes it.
    """
    indices = {"cache_seqlens": cache_seqlens, "conv_state_indices": conv_state_indices}
    checks.require_types({"x": x, "conv_state": conv_state, "weight": weight}, {"bias": bias, **indices})
    if x.dim() not in (2, 3):
        raise ArgumentError(f"x must be [batch, channels] or [batch, channels, tokens], not {list(x.shape)}")
    tokens = x if x.dim() == 3 else x.unsqueeze(2)
    tensors = (tokens, conv_state, weight, bias, cache_seqlens, conv_state_indices)
    y = routes.update(tensors, checks.activation_of(activation))
    return y if x.dim() == 3 else y.squeeze(2)


def causal_conv1d_varlen_states(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    """The last tokens of each sequence in x, [tokens, channels], as [sequences, channels, state_len].

    A shorter sequence has zeros on its left. The result has no gradient.
    """
    checks.require_types({"x": x, "cu_seqlens": cu_seqlens}, {})
    state_len = memos.plain(state_len)
    checks.require_tokens(x, state_len)
    return routes.last_tokens(x.t().unsqueeze(0), cu_seqlens, state_len)


# Those of `causal_conv1d.cpp_functions`, which mamba_ssm calls within its own autograd Functions.


def causal_conv1d_fwd_function(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    final_states_out: Tensor | None,
    silu_activation: bool,
) -> Tensor | tuple[Tensor, Tensor]:
    activation = "silu" if silu_activation else None
    return causal_conv1d_fn(x, weight, bias, seq_idx, initial_states, False, final_states_out, activation)


def causal_conv1d_bwd_function(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dout: Tensor,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    dfinal_states: Tensor | None,
    dx: Tensor | None,
    return_dinitial_states: bool,
    silu_activation: bool,
) -> Sequence[Tensor | None]:
    """The gradients of x, the weight, the bias and the initial states. The first goes to `dx` if given."""
    optional = {
        "bias": bias,
        "seq_idx": seq_idx,
        "initial_states": initial_states,
        "dfinal_states": dfinal_states,
    }
    checks.require_types({"x": x, "weight": weight, "dout": dout}, {**optional, "dx": dx})
    given = Sequences(x, weight, bias, seq_idx, None, initial_states)
    if return_dinitial_states and initial_states is None:
        checks.require_sequences(given, True)
        given = given._replace(initial=x.new_zeros(*x.shape[:2], weight.shape[1] - 1))
    *others, dinitial = routes.gradients(given, "silu" if silu_activation else None, dout, dfinal_states, dx)
    return *others, dinitial if return_dinitial_states else None


def causal_conv1d_update_function(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu_activation: bool,
    cache_seqlens: Tensor | None,
    conv_state_indices: Tensor | None,
) -> Tensor:
    activation = "silu" if silu_activation else None
    return causal_conv1d_update(x, conv_state, weight, bias, activation, cache_seqlens, conv_state_indices)
