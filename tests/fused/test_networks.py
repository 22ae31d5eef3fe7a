"""The backend on libraries' models, and among ranks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tconv
from tests.fused.support import assert_as_float64, images, scrambled, without_inductor

create = pytest.importorskip("tools.count_bytes", reason="it needs timm and torchvision").create

LONG, SLOW = pytest.mark.long, pytest.mark.slow
ROOT = Path(__file__).parents[2]
MOBILENET, EFFICIENTNET, V4 = "mobilenet_v2", "timm/efficientnet_b0", "timm/mobilenetv4_conv_medium"
FUSED = ["fused_forward", "fused_backward"]


@pytest.mark.parametrize(
    ("name", "path", "channels", "kinds"),
    [
        pytest.param(MOBILENET, "features.2", 16, FUSED, marks=LONG),
        pytest.param(EFFICIENTNET, "blocks.2.0", 24, FUSED, marks=SLOW),
        pytest.param("timm/tf_efficientnet_b0", "blocks.1.0", 16, FUSED, marks=SLOW),
        pytest.param(V4, "blocks.1.1", 80, ["fused_forward", *FUSED, "dgrad", "wgrad"], marks=SLOW),
    ],
)
def test_a_block_matches_float64_over_several_steps(name, path, channels, kinds, triton_backend, launched):
    model = scrambled(create(name).get_submodule(path)).double()
    with without_inductor():
        assert_as_float64(model, [images(2, channels, 6, 6) for _ in range(2)])
    assert launched.kinds == [*kinds, *kinds, *["fused_forward"] * kinds.count("fused_forward")]


@SLOW
@pytest.mark.parametrize(
    ("name", "layers", "first_norms"), [(MOBILENET, 17, 17), (EFFICIENTNET, 16, 16), (V4, 30, 14)]
)
def test_every_depthwise_layer_is_fused_with_its_norms(name, layers, first_norms):
    """MobileNetV4's other layers begin a block, and so read a residual sum or share their input with one."""
    compiled = torch.compile(create(name), backend="tconv")
    rows = tconv.explain(compiled, torch.randn(2, 3, 64, 64), target="sm_90").rows
    forward = [row for row in rows if row.kernel == "fused_forward"]
    assert len({row.layer for row in forward}) == layers == len({row.layer for row in rows})
    assert all("conv+statistics" in row.reason for row in forward)
    assert sum("fused as norm" in row.reason for row in forward) == first_norms


@SLOW
def test_two_ranks_stay_in_step_with_eager_torch(tmp_path):
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    commands = [[sys.executable, "-m", "tests.fused.ranks", rank, tmp_path] for rank in "01"]
    processes = [subprocess.Popen(own, cwd=ROOT, env=environment) for own in commands]
    try:
        assert [process.wait(400) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
