"""The fused and causal families, which the shared suite leaves out, on other targets and at the driver."""

import pytest
import torch

from tconv import causal
from tconv.hardware.device import target
from tconv.launch.estimate import estimate
from tconv.launch.family import Candidate
from tconv.ops import task_of
from tests.fused.support import fused_layer, pointwise_layer
from tests.kernels.test_compile import OTHER_ARCHS
from tests.launch.test_launcher import check_launch

NAMES = ["fused_forward", "fused_backward", "fused_forward", "pointwise_product", "pointwise_backward"]
NAMES += ["causal_forward", "depthwise_backward", "last_tokens", "causal_update"]


@pytest.fixture
def passes(triton_backend, launched):
    """The problems of NAMES, in that order."""
    infers = fused_layer(norm_after="running", activation="silu", bias=True, dtype="float64")
    x, weight = torch.randn(1, 9, 8, requires_grad=True).bfloat16().mT, torch.randn(8, 4, requires_grad=True)
    bounds = torch.tensor([0, 3, 9])
    causal.causal_conv1d_fn(x, weight, activation="silu", cu_seqlens=bounds).sum().backward()
    with torch.no_grad():
        states = causal.causal_conv1d_varlen_states(x[0].mT, bounds, 3)
        causal.causal_conv1d_update(x[0, :, :2].mT, states, weight, activation="silu")
    layers = (fused_layer(), infers, pointwise_layer(norm_before="relu"))
    fused = [layer.problem(name) for layer in layers for name in layer.passes]
    return [*fused, *(plan.problem for plan in launched)]


def family_of(problem):
    return task_of(problem).families[0]


@pytest.mark.parametrize("arch", OTHER_ARCHS)
def test_default_configs_compile_for_each_target(arch, passes):
    families, device = list(map(family_of, passes)), target(arch)
    assert [family.name for family in families] == NAMES
    for family, problem in zip(families, passes, strict=True):
        figures = estimate(problem, Candidate(family, family.default(problem, device)), device)
        assert figures.instructions > 0 and figures.shared_bytes <= device.shared_bytes


@pytest.mark.cuda
@pytest.mark.oldest
@pytest.mark.long
def test_the_driver_receives_what_their_binaries_declare(simulator, passes):
    for problem in passes:
        check_launch(family_of(problem), problem)
    assert [family_of(problem).name for problem in passes] == NAMES
