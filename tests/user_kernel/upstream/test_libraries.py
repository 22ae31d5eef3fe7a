"""Layers of three libraries, unedited, forward and backward. `make test-upstream` installs them."""

import importlib
import importlib.util
import sys

import pytest
import torch
import torch.nn.functional as F

pytestmark = [pytest.mark.slow, pytest.mark.cuda]


@pytest.fixture
def library(swap):
    """Imports a module anew, so that its kernels get the swapped decorator."""
    packages = []

    def load(name):
        packages.append(package := name.partition(".")[0])
        if not (spec := importlib.util.find_spec(package)):
            pytest.skip(f"needs {package}, which `make test-upstream` installs")
        if (
            package == "mamba_ssm"
        ):  # Its __init__.py imports a compiled extension, which these layers do not use.
            sys.modules[package] = importlib.util.module_from_spec(spec)
        return importlib.import_module(name)

    yield load
    for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
        del sys.modules[name]


def both_ways(layer, inputs, gradient, *device):
    """The output and the gradient of each input, by name."""
    leaves = {name: tensor.to(*device, copy=True).requires_grad_() for name, tensor in inputs.items()}
    output = layer(**leaves)
    output.backward(gradient.to(output))
    return {"output": output, **{name: leaf.grad for name, leaf in leaves.items()}}


def check(swap, layer, reference, inputs, share, **rules):
    gradient = torch.randn(reference(**inputs).shape).to(next(iter(inputs.values())).dtype)
    expected = both_ways(reference, inputs, gradient, torch.float64)
    swap.check(lambda: both_ways(layer, inputs, gradient, "cuda"), expected, share, **rules)
    assert swap.warned() == []


def test_ligers_dyt(swap, library):
    """Its blocks split a row in five, three or two, and each stores a partial sum of alpha's gradient."""
    layer, width = library("liger_kernel.ops.dyt").LigerDyTFunction.apply, 4096 + 512
    inputs = {
        "x": torch.randn(6, width),
        "alpha": torch.tensor([0.5]),
        "gamma": torch.randn(width),
        "beta": torch.randn(width),
    }
    check(
        swap,
        lambda **given: layer(*given.values()),
        lambda x, alpha, gamma, beta: gamma * torch.tanh(alpha * x) + beta,
        inputs,
        1e-4,
        searched=["_dyt_fwd_kernel", "_dyt_bwd_kernel"],
    )


def selective_scan(x, dt, A, B, C, D, dt_bias, z=None):
    """Mamba2's recurrence, for one sequence and one group."""
    x, B, C, steps = (
        x[0].double(),
        B[0, :, 0].double(),
        C[0, :, 0].double(),
        F.softplus(dt[0] + dt_bias).double(),
    )
    decay = (steps * A).cumsum(0).T
    later = torch.ones(len(x), len(x), dtype=torch.bool).triu(1)
    weights = (decay[:, :, None] - decay[:, None]).masked_fill(later, -torch.inf).exp() * (C @ B.T)
    y = (torch.einsum("hts,sh,shp->thp", weights, steps, x) + x * D[:, None])[None]
    return y if z is None else y * F.silu(z)


def test_mamba2(swap, library):
    """Blocks split a chunk of 128 tokens in one to four, and a state of 4096 cells in two to 64."""
    scan = library("mamba_ssm.ops.triton.ssd_combined").mamba_chunk_scan_combined
    tokens, heads, size = 256, 2, 64
    inputs = {
        "x": torch.randn(1, tokens, heads, size).bfloat16(),
        "dt": torch.randn(1, tokens, heads),
        "A": -torch.rand(heads) - 0.5,
        "B": torch.randn(1, tokens, 1, size).bfloat16(),
        "C": torch.randn(1, tokens, 1, size).bfloat16(),
        "D": torch.randn(heads),
        "dt_bias": torch.randn(heads) - 4,
    }
    check(
        swap,
        lambda **given: scan(**given, chunk_size=128, dt_softplus=True),
        selective_scan,
        inputs,
        0.02,
        repeat_share=1e-5,  # It adds float32 with atomics.
        searched=[
            "_bmm_chunk_bwd_kernel",
            "_bmm_chunk_fwd_kernel",
            "_chunk_cumsum_bwd_kernel",
            "_chunk_cumsum_fwd_kernel",
            "_chunk_scan_bwd_dc_kernel",
            "_chunk_scan_bwd_dcb_kernel",
            "_chunk_scan_bwd_ddAcs_stable_kernel",
            "_chunk_scan_bwd_dstates_kernel",
            "_chunk_scan_chunk_state_bwd_dx_kernel",
            "_chunk_scan_fwd_kernel",
            "_chunk_state_bwd_db_kernel",
            "_chunk_state_fwd_kernel",
            "_state_passing_bwd_kernel",
            "_state_passing_fwd_kernel",
        ],
    )


def gated_delta_rule(q, k, v, g, beta):
    """Token by token, for one sequence."""
    state, outputs = torch.zeros(q.shape[2], q.shape[3], v.shape[3], dtype=torch.float64), []
    for query, key, value, gate, rate in zip(*(own[0].double() for own in (q, k, v, g, beta)), strict=True):
        state = state * gate.exp()[:, None, None]
        change = rate[:, None] * (value - torch.einsum("hk,hkv->hv", key, state))
        state = state + key[:, :, None] * change[:, None]
        outputs.append(torch.einsum("hk,hkv->hv", query, state) * q.shape[3] ** -0.5)
    return torch.stack(outputs)[None]


def test_flas_gated_delta_rule(swap, library):
    """Blocks split a head of 128 channels in one to four. The last of the three chunks is short."""
    rule = library("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    shape = (1, 160, 1, 128)
    inputs = {
        "q": F.normalize(torch.randn(shape), dim=-1).bfloat16(),
        "k": F.normalize(torch.randn(shape), dim=-1).bfloat16(),
        "v": torch.randn(shape).bfloat16(),
        "g": F.logsigmoid(torch.randn(shape[:3]) + 4),
        "beta": torch.rand(shape[:3]).bfloat16(),
    }
    check(
        swap,
        lambda **given: rule(**given)[0],
        gated_delta_rule,
        inputs,
        0.02,
        searched=[
            "chunk_bwd_kernel_dqkwg",
            "chunk_bwd_kernel_dv_local",
            "chunk_fwd_kernel_o",
            "chunk_gated_delta_rule_bwd_kernel_dhu_blockdim64",
            "chunk_gated_delta_rule_fwd_kernel_h_blockdim64",
            "chunk_local_cumsum_scalar_kernel",
            "chunk_scaled_dot_kkt_fwd_kernel",
            "merge_16x16_to_64x64_inverse_kernel",
            "prepare_wy_repr_bwd_kernel",
            "recompute_w_u_fwd_kernel",
        ],
    )
