"""`causal_conv1d_fn`: values and gradients against float64, by the kernels and by their reference."""

import numpy as np
import pytest
import torch
from torch.autograd.functional import jacobian
from torch.utils.checkpoint import checkpoint

import tconv
from tconv.cache.store import Store
from tconv.causal import causal_conv1d_fn, causal_conv1d_update, causal_conv1d_varlen_states
from tconv.launch import triton_api
from tests.causal.support import assert_onnx_has_all_of, assert_right, doubled, draw, exact

BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
IDS = [[0, 0, 0, 1, 2, 2, -1, -1, 3, 3, 3, 3, 3, 2, 2, 4], [5] * 7 + [6] * 9]

CASES = {
    "mamba": {"shape": (2, 24, 75), "layout": "slice", "dtype": BF16, "terms": F32},
    "lfm2": {
        "shape": (2, 12, 40),
        "width": 3,
        "layout": "token_major",
        "dtype": F16,
        "bias": False,
        "activation": None,
    },
    "contiguous": {"shape": (2, 5, 80), "width": 2, "dtype": BF16},
    "contiguous odd": {"shape": (1, 3, 37), "dtype": F64, "states": True},
    "stepped": {"shape": (2, 3, 20), "width": 5, "layout": "stepped", "states": True},
    "odd slice": {"shape": (3, 7, 35), "layout": "odd_slice", "dtype": BF16, "states": True},
    "shorter than the filter": {"shape": (2, 8, 2), "width": 7, "layout": "token_major", "states": True},
    "one token": {"shape": (1, 1, 1), "states": True},
    "one tap": {"shape": (2, 4, 9), "width": 1, "layout": "token_major"},
    "one tap with states": {"shape": (2, 4, 9), "width": 1, "states": True},
    "wide": {"shape": (1, 4, 50), "width": 13, "layout": "token_major", "states": True},
    "seq_idx": {"shape": (2, 8, 16), "layout": "token_major", "seq_idx": IDS},
    "seq_idx contiguous": {
        "shape": (2, 3, 16),
        "width": 3,
        "seq_idx": IDS,
        "dtype": BF16,
        "activation": None,
    },
    "seq_idx after states": {
        "shape": (3, 4, 16),
        "layout": "token_major",
        "seq_idx": [[7] + [8] * 15, [2, 2, 3] + [2] * 13, [-1, 4, 4] + [5] * 13],
        "states": True,
    },
    "seq_idx after states, in bands": {
        "shape": (1, 2, 40),
        "width": 6,
        "seq_idx": [[3] * 4 + [1] * 36],
        "states": True,
    },
    "cu_seqlens": {
        "shape": (1, 8, 90),
        "layout": "slice",
        "cu_seqlens": [0, 1, 1, 3, 75, 90],
        "states": True,
    },
    "cu_seqlens with spare tokens": {"shape": (1, 3, 24), "cu_seqlens": [2, 9, 17], "dtype": F16},
}


def compare(
    device,
    shape,
    width=4,
    layout="contiguous",
    dtype=F32,
    terms=None,
    bias=True,
    activation="silu",
    states=False,
    seq_idx=None,
    cu_seqlens=None,
    call=causal_conv1d_fn,
):
    count, channels = len(cu_seqlens) - 1 if cu_seqlens else shape[0], shape[1]
    x, weight = (
        draw(shape, dtype, device, layout),
        torch.randn(channels, width).to(device, terms or dtype) / 2,
    )
    bias = torch.randn(channels).to(weight) if bias else None
    initial = draw((count, channels, width - 1), dtype, device, "token_major") if states else None
    ids, bounds = (
        values and torch.tensor(values, dtype=torch.int32, device=device) for values in (seq_idx, cu_seqlens)
    )
    leaves = [tensor.requires_grad_() for tensor in (x, weight, bias, initial) if tensor is not None]

    states = states and not seq_idx  # From here on, the final ones.
    got = call(x, weight, bias, ids, initial, states, None, activation, cu_seqlens=bounds)
    got = got if states else (got,)
    wide = [doubled(tensor) for tensor in (x, weight, bias, ids, bounds, initial)]
    expected = exact(*wide, activation)[: len(got)]
    assert (got[0].dtype, got[0].stride()) == (dtype, torch.empty_like(x).stride())
    assert not states or got[1].stride(1) == 1 or channels == 1 or width == 1
    outer = [torch.randn_like(tensor) for tensor in got]
    gradients = torch.autograd.grad(got, leaves, outer)
    wide_leaves = [tensor for tensor in wide if tensor is not None and tensor.requires_grad]
    exact_gradients = torch.autograd.grad(expected, wide_leaves, [doubled(tensor) for tensor in outer])
    assert [tensor.dtype for tensor in gradients] == [tensor.dtype for tensor in leaves]
    for tensor, right in zip((*got, *gradients), (*expected, *exact_gradients), strict=True):
        assert_right(tensor, right)


@pytest.mark.kernel
@pytest.mark.parametrize("case", CASES)
def test_the_kernels_match_float64(case, device, launched, triton_backend):
    compare(device, **CASES[case])
    assert launched.kernels == ["causal_forward", "depthwise_backward"]


@pytest.mark.ptx
@pytest.mark.parametrize("way", ["sm_90"])
@pytest.mark.parametrize(
    "case", ["mamba", "contiguous", "odd slice", "seq_idx", "seq_idx after states", "cu_seqlens"]
)
@pytest.mark.oldest
def test_the_compiled_kernels_match_float64(case, device, launched, triton_backend):
    compare(device, **CASES[case])
    assert launched.kernels == ["causal_forward", "depthwise_backward"]


@pytest.mark.parametrize("case", CASES)
def test_the_reference_serves_on_a_cpu(case, launched):
    compare("cpu", **CASES[case])
    assert not launched


@pytest.mark.cuda
@pytest.mark.parametrize("case", ["mamba", "seq_idx", "cu_seqlens"])
def test_on_a_gpu_the_kernels_are_checked_and_never_raced(case, device, launched, cache):
    compare(device, **CASES[case])
    assert launched.kernels == ["causal_forward"] * 2 + ["depthwise_backward"] * 2
    assert not Store(cache).entries()


@pytest.mark.cuda
def test_during_graph_capture_an_unchecked_kernel_yields_to_the_reference(device, launched):
    tensors = torch.randn(2, 4, 9, device=device), torch.randn(4, 3, device=device)
    wide = [doubled(tensor) for tensor in tensors]
    expected = (y := exact(*wide)[0]), *torch.autograd.grad(y.square().sum(), wide)

    def step():
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        return (y := causal_conv1d_fn(*leaves)), *torch.autograd.grad(y.square().sum(), leaves)

    for kernels in ([], ["causal_forward", "depthwise_backward"]):
        launched.clear()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            found = step()
        graph.replay()
        assert launched.kernels == kernels
        for got, right in zip(found, expected, strict=True):
            assert_right(got, right)
        step()


@pytest.mark.parametrize("backend", ["triton", "auto"])
@pytest.mark.parametrize("case", ["mamba", "cu_seqlens"])
@pytest.mark.oldest
def test_a_call_compiles_to_one_graph(case, backend, launched):
    torch.compiler.reset()
    with tconv.options(backend=backend):
        compare(
            "cpu", **CASES[case], call=torch.compile(causal_conv1d_fn, backend="aot_eager", fullgraph=True)
        )
    assert launched.kernels == ["causal_forward", "depthwise_backward"] * (backend == "triton")


@pytest.mark.long
def test_inductor_runs_the_kernels_at_any_length(launched, triton_backend):
    torch.compiler.reset()
    compiled = torch.compile(causal_conv1d_fn, fullgraph=True, dynamic=True)
    for length in (19, 23):
        compare("cpu", (2, 8, length), layout="slice", states=True, call=compiled)
    assert launched.kernels == ["causal_forward", "depthwise_backward"] * 2


def test_a_checkpoint_may_recompute_by_the_reference(launched):
    def call(*arguments, **named):
        with tconv.options(backend="triton"):
            return checkpoint(causal_conv1d_fn, *arguments, **named, use_reentrant=False)

    compare("cpu", **CASES["stepped"], call=call)
    assert launched.kernels == ["causal_forward", "depthwise_backward"]


def cross_with_nan(device, packing):
    x, weight = draw((1, 4, 40), F32, device, "token_major"), torch.randn(4, 4, device=device)
    bounds = torch.tensor([0, 17, 19, 40], dtype=torch.int32, device=device)
    ids = torch.tensor([[0] * 17 + [1] * 2 + [2] * 21], dtype=torch.int32, device=device)
    named = {"seq_idx": ids} if packing == "seq_idx" else {"cu_seqlens": bounds}
    results = []
    for value in (0.0, torch.nan):
        spoilt, dy = x.clone(), torch.ones_like(x)
        spoilt[..., 17:19] = dy[..., 17:19] = value
        y = causal_conv1d_fn(spoilt.requires_grad_(), weight, activation="silu", **named)
        results.append(torch.cat([y, *torch.autograd.grad(y, spoilt, dy)]))
    assert results[1][..., 17:19].isnan().all()
    assert torch.equal(*(result[..., ids[0] != 1] for result in results))


@pytest.mark.kernel
@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("packing", ["seq_idx", "cu_seqlens"])
@pytest.mark.oldest
def test_a_nan_stays_in_its_sequence(packing, backend, device, launched):
    with tconv.options(backend=backend):
        cross_with_nan(device, packing)
    assert launched.kernels == ["causal_forward", "depthwise_backward"] * 2 * (backend == "triton")


@pytest.mark.ptx
@pytest.mark.parametrize("way", ["sm_80"])
@pytest.mark.parametrize("packing", ["seq_idx", "cu_seqlens"])
def test_a_nan_stays_in_its_sequence_in_compiled_code(packing, device, launched, triton_backend):
    cross_with_nan(device, packing)
    assert launched.kernels == ["causal_forward", "depthwise_backward"] * 2


@pytest.mark.kernel
@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize(
    "bounds",
    [[-5, 3, 99], [0, 9, 4, 12], [3, 2**31 - 1, -(2**31), 5], [0, 5, 11, 0, 0, 0], [7, 2, -1, 9, 8]],
    ids=str,
)
def test_a_bound_is_kept_within_the_tokens_and_above_the_earlier_ones(bounds, backend, device, launched):
    x, cu_seqlens = torch.randn(12, 4, device=device), torch.tensor(bounds, device=device)
    with tconv.options(backend=backend):
        compare(device, (1, 4, 12), width=3, cu_seqlens=bounds, states=True)
        states = causal_conv1d_varlen_states(x, cu_seqlens, 2)
    assert_right(states, exact(doubled(x.mT[None]), torch.ones(4, 3), cu_seqlens=cu_seqlens)[1])
    assert launched.kernels == ["causal_forward", "depthwise_backward", "last_tokens"] * (backend == "triton")


def test_chunks_that_pass_on_their_states_equal_the_whole(launched, triton_backend):
    x, weight, state = (
        torch.randn(2, 4, 12).double(),
        torch.randn(4, 4).double(),
        torch.zeros(2, 4, 3).double(),
    )
    parts = [
        causal_conv1d_fn(chunk, weight, None, None, state, True, state) for chunk in x.split([1, 2, 9], 2)
    ]
    assert all(final is state for _, final in parts)
    assert_right(torch.cat([y for y, _ in parts], 2), exact(x, weight)[0])
    assert launched.kernels == ["causal_forward"] * 3


def test_gradients_of_the_second_order_are_right(launched, triton_backend):
    leaves = [torch.randn(shape).double().requires_grad_() for shape in ((1, 2, 3), (2, 3), (2,), (1, 2, 2))]

    def call(x, weight, bias, initial):
        return causal_conv1d_fn(x, weight, bias, None, initial, True, activation="swish")

    assert torch.autograd.gradgradcheck(call, leaves, fast_mode=True)
    assert "causal_forward" in launched.kernels


def test_only_the_input_is_kept_and_the_output_may_change_in_place(launched, triton_backend):
    x, weight = draw((2, 8, 16), F32, "cpu", "slice").requires_grad_(), torch.randn(8, 4)
    y = causal_conv1d_fn(x, weight, activation="silu")
    assert [tensor.data_ptr() for tensor in y.grad_fn.saved_tensors if tensor is not None] == [
        x.data_ptr(),
        weight.data_ptr(),
    ]
    y.mul_(2).sum().backward()
    wide = doubled(x)
    assert_right(
        x.grad, *torch.autograd.grad(2 * exact(wide, weight.double(), activation="silu")[0].sum(), wide)
    )


@pytest.mark.parametrize("shape", [(0, 4, 5), (2, 0, 5), (2, 4, 0)])
def test_empty_input_gives_empty_output(shape, triton_backend):
    x, initial = torch.randn(shape, requires_grad=True), torch.randn(*shape[:2], 2)
    weight = torch.randn(shape[1], 3, requires_grad=True)
    y, final = causal_conv1d_fn(x, weight, initial_states=initial, return_final_states=True)
    y.sum().backward()
    assert y.shape == x.grad.shape == shape and torch.equal(final, initial) and not weight.grad.any()


@pytest.mark.kernel
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_varlen_states_are_each_sequences_last_tokens(backend, device, launched):
    x, bounds = torch.randn(9, 5, device=device), torch.tensor([0, 2, 2, 9], dtype=torch.int32, device=device)
    with tconv.options(backend=backend):
        states = causal_conv1d_varlen_states(x, bounds, 4)
    expected = x.new_zeros(3, 5, 4)
    expected[0, :, 2:], expected[2] = x[:2].T, x[5:].T
    assert torch.equal(states, expected)
    assert launched.kernels == ["last_tokens"] * (backend == "triton")


def test_a_state_length_may_be_numpys():
    states = causal_conv1d_varlen_states(torch.ones(2, 1), torch.tensor([0, 2]), np.int64(3))
    assert states.tolist() == [[[0, 1, 1]]]


@pytest.mark.cuda
@pytest.mark.filterwarnings("error")
def test_a_float64_weight_beside_float32_passes_the_check(device, launched):
    weight = torch.randn(4, 3, dtype=F64, device=device, requires_grad=True)
    causal_conv1d_fn(torch.randn(2, 4, 9, device=device), weight).sum().backward()
    assert launched.kernels == ["causal_forward"] * 2 + ["depthwise_backward"] * 2


def test_the_final_states_may_overwrite_a_view_of_the_initial_ones():
    x, weight, pool = torch.randn(1, 4, 9), torch.randn(4, 3, requires_grad=True), torch.randn(2, 4, 2)
    expected = torch.autograd.grad(causal_conv1d_fn(x, weight, initial_states=pool[:1]).sum(), weight)
    y = causal_conv1d_fn(x, weight, initial_states=pool[:1], final_states_out=pool[:1])
    torch.testing.assert_close(torch.autograd.grad(y.sum(), weight), expected)
    assert torch.equal(pool[:1], x[..., -2:])


@pytest.mark.cuda
def test_batched_gradients_are_right(device):
    def run(x, weight, initial):
        return causal_conv1d_fn(x, weight, None, None, initial, True, activation="silu")

    tensors = tuple(torch.randn(shape, dtype=F64, device=device) for shape in ((1, 2, 4), (2, 3), (1, 2, 2)))
    torch.testing.assert_close(jacobian(run, tensors, vectorize=True), jacobian(run, tensors))


@pytest.mark.kernel
def test_sequence_first_batches_share_their_binaries(device, launched, triton_backend):
    weight = torch.randn(8, 4, device=device, requires_grad=True)
    for batch in (2, 3):
        x = torch.randn(10, batch, 8, device=device).permute(1, 2, 0).requires_grad_()
        wide = doubled(x), doubled(weight)
        expected = exact(*wide)[0]
        expected = expected, *torch.autograd.grad(expected.sum(), wide)
        for y in (causal_conv1d_fn(x, weight), tconv.conv1d(x, weight[:, None], padding="causal", groups=8)):
            for tensor, right in zip((y, *torch.autograd.grad(y.sum(), (x, weight))), expected, strict=True):
                assert_right(tensor, right)
    binaries = [triton_api.binaries(plan.launches[:1]) for plan in launched]
    assert binaries[:4] == binaries[4:]


def through_a_cache(x, weight, cache):
    """Each call's states change before the backward pass."""
    first = causal_conv1d_fn(x, weight, None, None, cache[0], True, cache[0], "silu")[0]
    second, final = causal_conv1d_fn(x, weight, None, None, cache[1], True)
    cache[1].copy_(final)
    return (
        first
        + second
        + causal_conv1d_update(x, cache[2], weight)
        + causal_conv1d_fn(x, weight, None, None, cache[3])
    )


@pytest.mark.parametrize("compiler", [None, pytest.param("inductor", marks=pytest.mark.long)])
def test_states_may_change_before_the_backward_pass(compiler, launched, triton_backend):
    torch.compiler.reset()
    x, weight = torch.randn(2, 4, 3), torch.randn(4, 3, requires_grad=True)
    cache, wide = [torch.randn(2, 4, 2) for _ in range(4)], doubled(weight)
    expected = sum(
        exact(x.double(), wide, initial=state.double(), activation=activation)[0]
        for state, activation in zip(cache, ["silu", None, None, None], strict=True)
    )
    run = torch.compile(through_a_cache, backend=compiler, fullgraph=True) if compiler else through_a_cache
    y = run(x, weight, cache)
    cache[3].zero_()
    assert_right(
        *(
            torch.autograd.grad(output.square().sum(), leaf)[0]
            for output, leaf in ((y, weight), (expected, wide))
        )
    )
    assert launched.kernels == ["causal_forward"] * 4 + ["depthwise_backward"] * 4


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("dtype", [F32, F16])
def test_autocast_changes_no_bit(dtype, backend, launched):
    x, weight = torch.randn(2, 4, 5).to(dtype), torch.randn(4, 3, requires_grad=True)

    def results():
        state, rows = x[..., :3].clone(), torch.tensor([1, 0])
        y = causal_conv1d_fn(x, weight) + causal_conv1d_update(x, state, weight, None, "silu", rows, rows)
        return y, state, *torch.autograd.grad(y.sum(), weight)

    with tconv.options(backend=backend):
        expected = results()
        with torch.autocast("cpu", BF16):
            torch.testing.assert_close(results(), expected, rtol=0, atol=0)
    assert launched.kernels == (["causal_forward"] * 2 + ["depthwise_backward"] * 2) * 2 * (
        backend == "triton"
    )


class EveryCall(torch.nn.Module):
    def forward(self, x, weight, bounds, state):
        packed = causal_conv1d_fn(x, weight, cu_seqlens=bounds)
        return (
            causal_conv1d_fn(x, weight, activation="silu") + packed + causal_conv1d_update(x, state, weight)
        )


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize("tracer", ["export", "jit"])
def test_a_trace_holds_only_what_onnx_has(tracer, device):
    def operands(bounds):
        torch.manual_seed(sum(bounds))
        tensors = torch.randn(1, 4, 9), torch.randn(4, 3), torch.tensor(bounds), torch.randn(1, 4, 3)
        return tuple(tensor.to(device) for tensor in tensors)

    if tracer == "export":
        traced = torch.export.export(EveryCall(), operands([0, 1, 2, 9])).module()
    else:
        traced = torch.jit.trace(EveryCall(), operands([0, 1, 2, 9]), check_trace=False)
    assert_onnx_has_all_of(traced.graph)
    ours, theirs = operands([0, 6, 9, 0]), operands([0, 6, 9, 0])
    torch.testing.assert_close((traced(*ours), ours), (EveryCall()(*theirs), theirs))
