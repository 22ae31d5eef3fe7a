"""A wrong argument gets an error that names it, whoever would serve."""

import pytest
import torch

import tconv
from tconv.causal import causal_conv1d_fn, causal_conv1d_update, causal_conv1d_varlen_states

WHOLE = {"x": torch.zeros(1, 4, 6), "weight": torch.zeros(4, 3)}
STEP = {"x": torch.zeros(2, 4), "conv_state": torch.zeros(2, 4, 2), "weight": torch.zeros(4, 3)}
STATES = {"x": torch.zeros(6, 4), "cu_seqlens": torch.tensor([0, 6]), "state_len": 2}
RIGHT = {causal_conv1d_fn: WHOLE, causal_conv1d_update: STEP, causal_conv1d_varlen_states: STATES}

WRONG = [
    (causal_conv1d_fn, "x", torch.zeros(4, 6)),
    (causal_conv1d_fn, "x", torch.zeros(1, 4, 6).long()),
    (causal_conv1d_fn, "x", None),
    (causal_conv1d_fn, "weight", torch.zeros(4, 1, 3)),
    (causal_conv1d_fn, "weight", torch.zeros(4, 0)),
    (causal_conv1d_fn, "weight", torch.zeros(4, 3, device="meta")),
    (causal_conv1d_fn, "bias", torch.zeros(3)),
    (causal_conv1d_fn, "bias", 1.0),
    (causal_conv1d_fn, "seq_idx", torch.zeros(1, 6)),
    (causal_conv1d_fn, "seq_idx", torch.zeros(1, 5).int()),
    (causal_conv1d_fn, "cu_seqlens", torch.zeros(1, 2).int()),
    (causal_conv1d_fn, "cu_seqlens", [0, 6]),
    (causal_conv1d_fn, "initial_states", torch.zeros(1, 4, 3)),
    (causal_conv1d_fn, "final_states_out", torch.zeros(2, 4, 2)),
    (causal_conv1d_fn, "activation", "relu"),
    (causal_conv1d_update, "x", torch.zeros(4)),
    (causal_conv1d_update, "conv_state", torch.zeros(2, 4, 1)),
    (causal_conv1d_update, "conv_state", torch.zeros(3, 4, 2)),
    (causal_conv1d_update, "conv_state", torch.zeros(1, 4, 2).expand(2, 4, 2)),
    (causal_conv1d_update, "cache_seqlens", torch.zeros(3).int()),
    (causal_conv1d_update, "conv_state_indices", torch.zeros(2)),
    (causal_conv1d_varlen_states, "x", torch.zeros(1, 6, 4)),
    (causal_conv1d_varlen_states, "cu_seqlens", torch.zeros(2)),
    (causal_conv1d_varlen_states, "state_len", -1),
]


@pytest.mark.parametrize("backend", ["triton", "auto"])
@pytest.mark.parametrize(("function", "name", "value"), WRONG, ids=[name for _, name, _ in WRONG])
def test_the_error_names_the_argument(function, name, value, backend):
    with tconv.options(backend=backend), pytest.raises((ValueError, TypeError), match=rf"^{name}\b"):
        function(**RIGHT[function] | {name: value})


def test_seq_idx_has_no_final_states():
    with pytest.raises(ValueError, match="give cu_seqlens"):
        causal_conv1d_fn(**WHOLE, seq_idx=torch.zeros(1, 6).int(), return_final_states=True)


def test_beside_seq_idx_the_bounds_are_checked_and_give_no_states():
    packed = WHOLE | {"seq_idx": torch.zeros(1, 6).int()}
    with pytest.raises(ValueError, match=r"^cu_seqlens"):
        causal_conv1d_fn(**packed, cu_seqlens=torch.zeros(3, 3))
    with pytest.raises(ValueError, match=r"^seq_idx cannot"):
        causal_conv1d_fn(**packed, cu_seqlens=torch.tensor([0, 6]), return_final_states=True)
