"""The workload records of causal calls and of fused layers' norms."""

import json

import pytest
import torch

import tconv
from tconv import causal
from tconv.errors import ArgumentError
from tconv.workloads import workload
from tests import commands
from tests.fused.support import fused_layer

CAUSAL = {"op": "causal", "input": [2, 8, 16], "weight": [8, 4]}
X, WEIGHT, BOUNDS = torch.randn(2, 16, 9)[..., 1:].mT, torch.randn(8, 4), torch.tensor([0, 5, 16])


def train(x=X, weight=WEIGHT, *rest, **named):
    result = causal.causal_conv1d_fn(x.detach().requires_grad_(), weight, *rest, **named)
    (result[0] if isinstance(result, tuple) else result).sum().backward()


def decode(**named):
    state = torch.zeros(5 if "conv_state_indices" in named else 2, 6, 8, dtype=torch.float64).mT
    causal.causal_conv1d_update(X[..., 0], state, WEIGHT, **named)


CALLS = {
    "a view": train,
    "mixed dtypes": lambda: train(X.bfloat16(), WEIGHT, torch.randn(8).half(), activation="swish"),
    "seq_idx": lambda: train(seq_idx=torch.zeros(2, 16, dtype=torch.int64)),
    "packed, with states": lambda: train(
        X[:1], cu_seqlens=BOUNDS, initial_states=torch.randn(2, 8, 3), return_final_states=True
    ),
    "one tap": lambda: train(X, WEIGHT[:, :1], return_final_states=True),
    "decoding": decode,
    "a ring in a pool": lambda: decode(cache_seqlens=BOUNDS[:2], conv_state_indices=BOUNDS[:2].int()),
    "last tokens": lambda: causal.causal_conv1d_varlen_states(X[0].t(), BOUNDS, 3),
    "mamba_ssm's backward": lambda: causal.functions.causal_conv1d_bwd_function(
        X, WEIGHT, None, X.contiguous(), None, None, torch.randn(2, 8, 3), torch.empty_like(X), True, True
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_recorded_call_reads_back_as_the_problems_that_it_ran(name, launched, tmp_path):
    with tconv.record(path := tmp_path / "layers.json"), tconv.options(backend="triton"):
        CALLS[name]()
    read = [layer.problem(pass_name) for layer in workload.read(path) for pass_name in layer.passes]
    assert read == [plan.problem for plan in launched] != []
    rows = commands.rows("bench", path, "--device", "cpu")
    assert [(row["entrant"], row["failures"]) for row in rows] == [("fallback", {})] * len(rows)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"input": [8, 16]}, r"input must be \[batch, channels, tokens\]"),
        ({"weight": [8, 1, 4]}, r"weight must be \[channels = 8, width\]"),
        ({"weight": [8, 0]}, "weight must be"),
        ({"stride": 2}, "the op \"causal\" has no field 'stride'"),
        ({"op": "conv", "weight": [8, 1, 4], "groups": 8, "seq_idx": True}, "a convolution has no field"),
        ({"sequences": 2}, "need a batch of 1"),
        ({"sequences": "2", "input": [1, 8, 16]}, "sequences must be a whole number"),
        ({"seq_idx": True, "final_states": True}, "seq_idx cannot go with"),
        ({"activation": "relu"}, "activation 'relu' is unknown"),
        ({"passes": "input_grad"}, "the passes are forward and backward, not input_grad"),
        ({"op": "causal_update", "state_length": 2}, "state_length must be a whole number of at least 3"),
        ({"op": "causal_update", "tensors": {"state": {"strides": [0, 4, 1]}}}, "state is written to"),
        ({"tensors": {"bias": {}}}, "this layer has no 'bias'"),
        ({"tensors": {"weight": "float32"}}, "tensors must be an object"),
        ({"tensors": {"weight": {"dtype": "int32"}}}, "tensors: weight: dtype 'int32' is unknown"),
        ({"tensors": {"weight": {"strides": [1]}}}, "one stride for each axis"),
        ({"input": [2**20, 8, 2**40]}, "larger than any memory"),
    ],
)
def test_a_bad_causal_layer_is_refused(changes, cause):
    with pytest.raises(ArgumentError, match=cause):
        workload.parse_layer(CAUSAL | changes)


def test_a_call_through_a_wrapping_module_is_named_after_the_layer_whose_weight_it_has(tmp_path):
    class Function(torch.nn.Module):
        def forward(self, x, weight):
            return causal.causal_conv1d_fn(x, weight)

    class Mixer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv1d = torch.nn.Conv1d(8, 8, 4, groups=8)

        def forward(self, x):
            return Function()(x, self.conv1d.weight.squeeze(1))

    model = torch.nn.Sequential(Mixer())
    with tconv.record(path := tmp_path / "layers.json"):
        model(X)
    assert (
        [layer.label for layer in workload.read(path)]
        == [tconv.explain(model, X).rows[0].layer]
        == ["0.conv1d"]
    )


def test_another_batch_leaves_packed_sequences_alone(tmp_path):
    records = [CAUSAL, CAUSAL | {"op": "causal_update"}, CAUSAL | {"input": [1, 8, 16], "sequences": 3}]
    (path := tmp_path / "layers.json").write_text(json.dumps(records))
    assert [each.layer.input_shape[0] for each in workload.sources_in([path], batches=[5])] == [5, 5, 1]


def test_a_norms_dtypes_reach_both_passes_and_are_written_back():
    layer = fused_layer(tensors={"first_weight": {"dtype": "bf16"}})
    for pass_name in layer.passes:
        dtypes = [spec.dtype for spec in layer.problem(pass_name).norm(0)]
        assert dtypes == [torch.float32, torch.float32, torch.bfloat16, torch.float32]
    assert workload.parse_layer(json.loads(json.dumps(workload.to_json(layer)))) == layer
    with pytest.raises(ArgumentError, match="the field 'strides' is unknown"):
        fused_layer(tensors={"first_weight": {"strides": [2]}})
