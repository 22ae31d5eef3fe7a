"""The causal passes in torch's operators: the fallback, and in float64 the right values.

The tokens, the initial states and one row of zeros are stacked as the rows of one table. Each tap of each
output is then the index of a row, whatever the packing. So nothing is multiplied by a zero that could let a
NaN through, and no step waits for the values of an index.

All are differentiable, and sum in float32 or more by operators that neither TF32 nor autocast touches. A
trace of them holds only operators that ONNX has.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tconv import torch_api, tracing
from tconv.ops.conv.activation import Activation, activate, differentiate


class Sequences(NamedTuple):
    """The operands of a causal filter."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None = None
    seq_idx: Tensor | None = None
    cu_seqlens: Tensor | None = None
    initial: Tensor | None = None


def forward(given: Sequences, activation: str | None, has_final: bool) -> tuple[Tensor, Tensor | None]:
    """The output and the final states."""
    x, table = given.x, _Rows(given.x, given.cu_seqlens, given.initial)
    taps, is_live = table.taps(given.weight.shape[1], given.seq_idx)
    values = activate(_preact(given, table, taps), Activation(activation) if activation else None)
    y = _like(x, torch.where(is_live, values, 0))
    return y, _states(table.values[table.ends(len(taps) - 1)], x.dtype) if has_final else None


def backward(
    given: Sequences, activation: str | None, dy: Tensor, dfinal: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """The gradients of x, the weight, the bias and the initial states."""
    x, weight, bias, seq_idx, cu_seqlens, initial = given
    table = _Rows(x, cu_seqlens, initial)
    (taps, is_live), dtype = table.taps(weight.shape[1], seq_idx), table.values.dtype
    gradient = _as_rows(dy, dtype)
    if activation:
        gradient, _ = differentiate(Activation(activation), gradient, _preact(given, table, taps), None, True)
    gradient = torch.where(is_live, gradient, 0)
    drows = torch.zeros_like(table.values)
    for tap, rows in zip(weight.to(dtype).unbind(1), taps, strict=True):
        drows = drows.index_add(0, rows, gradient * tap)
    if dfinal is not None:
        drows = drows.index_add(0, table.ends(len(taps) - 1).flatten(), _as_rows(dfinal, dtype))
    dw = torch.stack([(table.values[rows] * gradient).sum(0) for rows in taps], 1).to(weight.dtype)
    dbias = None if bias is None else gradient.sum(0).to(bias.dtype)
    dinitial = None
    if initial is not None:
        dinitial = _states(drows[table.tokens : -1].reshape(initial.transpose(1, 2).shape), initial.dtype)
    return _like(x, drows[: table.tokens]), dw, dbias, dinitial


def last_tokens(x: Tensor, cu_seqlens: Tensor, count: int) -> Tensor:
    table = _Rows(x, cu_seqlens, None)
    return _states(table.values[table.ends(count)], x.dtype)


def update(
    x: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cache_seqlens: Tensor | None,
    state_indices: Tensor | None,
    activation: str | None,
    convolve: Callable[[Sequences, str | None, bool], tuple[Tensor, Tensor | None]] = forward,
) -> Tensor:
    """Changes the state in place. Of the samples that name one row, all read it, and the last writes it."""
    (batch, channels, length), (pool, _, size) = x.shape, state.shape
    dtype = torch.promote_types(torch.promote_types(x.dtype, state.dtype), torch.float32)
    held, rows = state.to(dtype, copy=True), None
    if state_indices is not None:  # Padding gets a spare row.
        rows = torch.where((state_indices >= 0) & (state_indices < pool), state_indices.long(), pool)
        spared = torch.cat([held, held.new_zeros(1, channels, size)])
        held = spared[rows]

    def ring(seen: Tensor, more: int) -> Tensor:
        """Where the cells lie, the oldest first, after `more` tokens than were `seen`."""
        turn = max(size, 1)
        cells = (seen.long()[:, None, None] % turn + more + torch.arange(size, device=x.device)) % turn
        return cells.expand(batch, channels, size)

    history = held if cache_seqlens is None else held.gather(2, ring(cache_seqlens, 0))
    initial = history[..., size - (weight.shape[1] - 1) :]
    y, _ = convolve(Sequences(x, weight, bias, initial=initial), activation, False)
    newer = torch.cat([history, x.to(dtype)], 2)[..., length:]
    if cache_seqlens is not None:
        newer = held.scatter(2, ring(cache_seqlens, length), newer)
    if rows is None:
        _write(state, newer)
        return y
    is_overwritten = (rows[:, None] == rows).triu(1).any(1)
    spared[torch.where(is_overwritten, pool, rows)] = newer
    _write(state, spared[:pool])
    return y.masked_fill_((rows == pool)[:, None, None], 0)


def _write(state: Tensor, values: Tensor) -> None:
    try:
        state.copy_(values)
    except RuntimeError:  # Autograd cannot follow a change to some views, such as those of `unbind`.
        state.data.copy_(values.detach())


def rising(bounds: Tensor) -> Tensor:
    """A bound below an earlier one counts as that earlier one."""
    if not (torch.jit.is_tracing() or tracing.is_exporting()):
        return bounds.cummax(0).values
    at = torch.arange(bounds.shape[0], device=bounds.device)  # ONNX has no `cummax`.
    return torch.where(at <= at[:, None], bounds, bounds[:, None]).amax(1)


def bounds_passed(bounds: Tensor, tokens: int) -> Tensor:
    """For each token, how many of these rising bounds lie at or before it."""
    within = bounds.long().clamp(0, tokens)
    return within.new_zeros(tokens + 1).scatter_add(0, within, torch.ones_like(within)).cumsum(0)[:-1]


class _Rows:
    """The table, and where each sequence lies in it."""

    def __init__(self, x: Tensor, cu_seqlens: Tensor | None, initial: Tensor | None) -> None:
        (batch, channels, length), dtype = x.shape, torch.promote_types(x.dtype, torch.float32)
        parts = [_as_rows(tensor, dtype) for tensor in (x, initial) if tensor is not None]
        self.values = torch.cat([*parts, parts[0].new_zeros(1, channels)])
        self.tokens, self._memory = batch * length, None if initial is None else initial.shape[2]
        if cu_seqlens is None:
            self._bounds = torch.arange(batch + 1, device=x.device) * length
        else:
            self._bounds = rising(cu_seqlens.long()).clamp(0, length)

    def taps(self, width: int, seq_idx: Tensor | None) -> tuple[list[Tensor], Tensor]:
        """For each tap, the row that each output reads. And as a column, which outputs are not just 0."""
        token = torch.arange(self.tokens, device=self._bounds.device)
        sequence = bounds_passed(self._bounds, self.tokens) - 1
        is_live = (sequence >= 0) & (sequence < self._bounds.shape[0] - 1)
        ids = None if seq_idx is None else seq_idx.flatten()
        is_live = is_live if ids is None else is_live & (ids >= 0)

        def each() -> Iterator[Tensor]:
            for lag in range(width - 1, -1, -1):
                counts = is_live
                if ids is not None:  # The cells of an initial state take the id of the first token.
                    counts = is_live & (ids[torch.maximum(token - lag, self._bounds[sequence])] == ids)
                yield torch.where(counts, self._row(sequence, token - lag), self.values.shape[0] - 1)

        return list(each()), is_live[:, None]

    def ends(self, count: int) -> Tensor:
        """The rows of each sequence's last cells, as [sequences, count]."""
        ends = self._bounds[1:, None]
        sequence = torch.arange(ends.shape[0], device=ends.device)[:, None]
        return self._row(sequence, ends - count + torch.arange(count, device=ends.device))

    def _row(self, sequence: Tensor, token: Tensor) -> Tensor:
        """A token's own row, or before its sequence's start that of an initial state, or else the zeros."""
        position = token - self._bounds[sequence]
        if self._memory is None:
            return torch.where(position >= 0, token, self.values.shape[0] - 1)
        return torch.where(position >= 0, token, self.tokens + (sequence + 1) * self._memory + position)


def _preact(given: Sequences, table: _Rows, taps: list[Tensor]) -> Tensor:
    values = table.values
    preact = values.new_zeros(()) if given.bias is None else given.bias.to(values.dtype)
    for tap, rows in zip(given.weight.to(values.dtype).unbind(1), taps, strict=True):
        preact = preact + values[rows] * tap
    return preact


def _as_rows(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    batch, channels, length = tensor.shape  # Batched gradients have no rule for `flatten`.
    return tensor.transpose(1, 2).reshape(batch * length, channels).to(dtype)


def _states(cells: Tensor, dtype: torch.dtype) -> Tensor:
    """[sequences, cells, channels] as a state, in which the channels stay adjacent."""
    return cells.to(dtype).contiguous().transpose(1, 2)


def _like(x: Tensor, rows: Tensor) -> Tensor:
    values = rows.reshape(x.transpose(1, 2).shape).transpose(1, 2)
    if torch.jit.is_tracing():  # Its ONNX exporter has no `copy`. A sum lies as its first term does.
        return torch.zeros_like(x) + values.to(x.dtype)
    # Under vmap the values may have a batch that x lacks.
    is_batched = torch_api.is_in_transform() or not (
        torch.compiler.is_compiling() or torch_api.has_storage(rows)
    )
    return values.to(x.dtype) if is_batched else torch.empty_like(x).copy_(values)
