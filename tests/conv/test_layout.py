import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._prims_common import suggest_memory_format

from tconv.ops.conv.layout import torch_sees_channels_last


@settings(max_examples=500)
@given(st.data(), st.lists(st.integers(1, 3), min_size=4, max_size=5))
def test_channels_last_is_recognised_as_torch_does(data, shape):
    last = [0, *range(2, len(shape)), 1]
    order = data.draw(st.just(last) | st.permutations(range(len(shape))))
    tensor = torch.empty_permuted(shape, order)[..., :: data.draw(st.integers(1, 2))]
    expected = suggest_memory_format(tensor) != torch.contiguous_format
    assert torch_sees_channels_last(tensor.shape, tensor.stride()) == expected
