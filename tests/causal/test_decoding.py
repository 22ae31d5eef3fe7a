"""`causal_conv1d_update`."""

import pytest
import torch

import tconv
from tconv.cache.store import Store
from tconv.causal import causal_conv1d_update
from tconv.launch import triton_api
from tests.causal.support import assert_right, doubled, draw, exact


def decode(device, size, steps, ring, dtype=torch.float32, width=4, update=causal_conv1d_update):
    """Feeds a sequence in pieces of `steps` tokens, where 0 is one token without its axis."""
    length = sum(max(step, 1) for step in steps)
    x, weight = draw((3, 6, length), dtype, device, "slice"), torch.randn(6, width, device=device)
    bias, state = torch.randn(6, device=device), torch.zeros(3, 6, size, dtype=dtype, device=device)
    origins = torch.tensor([0, 5, 1002], dtype=torch.int32, device=device)
    outputs, at = [], 0
    for step in steps:
        piece = x[..., at : at + step] if step else x[..., at]
        y = update(piece, state, weight, bias, "silu", origins + at if ring else None)
        assert (y.shape, y.dtype) == (piece.shape, dtype)
        outputs.append(y if step else y[..., None])
        at += max(step, 1)
    wide = [tensor.cpu().double() for tensor in (x, weight, bias)]
    assert_right(torch.cat(outputs, 2), exact(*wide, activation="silu")[0])
    for row, tokens, origin in zip(state, x, origins.tolist(), strict=True):
        assert torch.equal(row.roll(-(origin + at), 1) if ring else row, tokens[:, length - size :])


@pytest.mark.kernel
@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("ring", [False, True])
@pytest.mark.parametrize(("width", "size"), [(4, 3), (4, 4), (3, 7), (1, 1)])
def test_decoding_equals_the_whole_sequence(width, size, ring, backend, device, launched):
    with tconv.options(backend=backend):
        decode(device, size, [0, 0, 1, 2, 9, 0], ring, width=width)
    assert launched.kernels == ["causal_update"] * 6 * (backend == "triton")
    assert all(len(plan.launches) == 1 for plan in launched)


def with_indices(device):
    x, weight = torch.randn(5, 6, device=device), torch.randn(6, 4, device=device)
    state = torch.randn(4, 6, 3, device=device)
    before, slots = state.clone(), torch.tensor([2, -1, 0, 4, 2**31 - 1], dtype=torch.int32, device=device)
    y = causal_conv1d_update(x, state, weight, weight[:, 0], conv_state_indices=slots)
    wide = [tensor.cpu().double() for tensor in (x[[0, 2], :, None], weight, weight[:, 0], before[[2, 0]])]
    expected, final = exact(*wide[:3], initial=wide[3])
    assert_right(y[[0, 2]], expected[..., 0])
    assert not y[[1, 3, 4]].any()
    assert torch.equal(state[[2, 0]].cpu(), final.float()) and torch.equal(state[[1, 3]], before[[1, 3]])


@pytest.mark.kernel
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_an_index_out_of_range_gives_zero_and_changes_no_state(backend, device, launched):
    with tconv.options(backend=backend):
        with_indices(device)
    assert launched.kernels == ["causal_update"] * (backend == "triton")


def with_shared_rows(device, rows, ring, tokens=2, channels=6):
    """As if each sample had a copy of its row, and the copies were put back in order."""
    x, weight = torch.randn(len(rows), channels, tokens), torch.randn(channels, 4)
    state, seen = torch.randn(5, channels, 4), torch.arange(len(rows)) * 3 - 4 if ring else None
    copies, expected_state = state[[row % 5 for row in rows]], state.clone()
    with tconv.options(backend="torch"):
        expected = causal_conv1d_update(x, copies, weight, None, "silu", seen)
    for sample, row in enumerate(rows):
        if 0 <= row < 5:
            expected_state[row] = copies[sample]
        else:
            expected[sample] = 0
    x, state, weight, rows = (torch.as_tensor(values).to(device) for values in (x, state, weight, rows))
    y = causal_conv1d_update(x, state, weight, None, "silu", seen.to(device) if ring else None, rows)
    assert_right(y, expected.double())
    assert torch.equal(state.cpu(), expected_state)


SHARED = [3, 0, -1, 3, 1, -1, 0, 3, 9, 9]


@pytest.mark.kernel
@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("ring", [False, True])
def test_samples_that_share_a_row_read_it_as_it_was_and_the_last_writes_it(ring, backend, device, launched):
    with tconv.options(backend=backend):
        with_shared_rows(device, SHARED, ring)
    assert launched.kernels == ["causal_update"] * (backend == "triton")


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("rows", [None, [2, 0, 2]], ids=str)
@pytest.mark.parametrize("ring", [False, True])
def test_steps_have_the_gradients_of_the_whole_sequence(ring, rows, backend, launched):
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((3, 4, 3), (4, 3), (4,), (3, 4, 2))]
    x, weight, bias, initial = leaves
    state, outputs, indices = initial.clone(), [], rows and torch.tensor(rows)
    with tconv.options(backend=backend):
        for at in range(3):
            token, seen = x[..., at].clone(), torch.full([3], at) if ring else None
            outputs.append(causal_conv1d_update(token, state, weight, bias, "silu", seen, indices))
            token.zero_()  # As a buffer that takes the next token.
    wide = x, weight, bias, initial = [doubled(tensor) for tensor in leaves]
    expected = exact(x, weight, bias, initial=initial[rows or slice(None)], activation="silu")[0]
    kept = slice(1, None) if rows else slice(None)  # The first sample's row is the last one's.
    got, expected = torch.stack(outputs, 2)[kept], expected[kept]
    assert_right(got, expected)
    gradients = torch.autograd.grad(got.square().sum(), leaves)
    for pair in zip(gradients, torch.autograd.grad(expected.square().sum(), wide), strict=True):
        assert_right(*pair)
    assert launched.kernels == (["causal_forward"] * 3 + ["depthwise_backward"] * 3) * (backend == "triton")


@pytest.mark.ptx
@pytest.mark.parametrize("way", ["sm_80", "sm_90"])
@pytest.mark.oldest
def test_the_compiled_kernel_decodes(device, launched, triton_backend):
    for ring in (False, True):
        decode(device, 4, [0, 2, 6], ring, torch.bfloat16)
    with_indices(device)
    with_shared_rows(device, [4, *[-1] * 130, *SHARED, 4], ring=True, channels=130)
    assert launched.kernels == ["causal_update"] * 8


@pytest.mark.cuda
def test_a_new_batch_size_is_not_compiled_checked_or_raced(device, launched, cache):
    weight, pool = torch.randn(6, 4, device=device), torch.zeros(64, 6, 4, device=device)
    for batch in (2, 1, 3, 16, 33):
        slots = torch.arange(64, dtype=torch.int32, device=device)[1 : batch + 1]
        causal_conv1d_update(torch.randn(batch, 6, device=device), pool, weight, conv_state_indices=slots)
    assert launched.kernels == ["causal_update"] * 6  # The first is the check.
    assert len({triton_api.binaries(plan.launches) for plan in launched}) == 1
    assert not Store(cache).entries()


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
@pytest.mark.parametrize("backend", ["triton", "auto"])
@pytest.mark.oldest
def test_a_compiled_step_updates_the_state(backend, compiler, launched):
    torch.compiler.reset()
    with tconv.options(backend=backend):
        decode(
            "cpu",
            4,
            [0] * 5,
            True,
            update=torch.compile(causal_conv1d_update, backend=compiler, fullgraph=True),
        )
    assert launched.kernels == ["causal_update"] * 5 * (backend == "triton")


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_autograd_learns_that_the_state_has_changed(backend):
    state, weight = torch.randn(1, 2, 3), torch.randn(2, 3, requires_grad=True)
    loss = (state * weight).sum()
    with tconv.options(backend=backend), torch.no_grad():
        causal_conv1d_update(torch.randn(1, 2), state, weight)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.cuda
@pytest.mark.filterwarnings("error")
def test_a_batch_of_padding_alone_passes_the_check(device, launched):
    x, pool = torch.randn(3, 6, device=device), torch.ones(4, 6, 4, device=device)
    slots = torch.tensor([-1], device=device).expand(3)
    y = causal_conv1d_update(x, pool, torch.randn(6, 4, device=device), conv_state_indices=slots)
    assert not y.any() and (pool == 1).all()
    assert launched.kernels == ["causal_update"] * 2


def test_a_step_with_gradients_writes_a_view_that_autograd_cannot_follow():
    pool, x, weight = torch.randn(2, 1, 4, 3), torch.randn(1, 4, requires_grad=True), torch.randn(4, 3)
    apart = pool[1].clone()
    found, expected = (causal_conv1d_update(x, state, weight) for state in (pool.unbind()[1], apart))
    torch.testing.assert_close((found, pool[1]), (expected, apart))
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (found, expected)))
