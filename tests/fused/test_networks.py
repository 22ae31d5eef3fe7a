"""The backend on libraries' models, and among ranks."""

import collections
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

import tconv
from tests.fused.support import assert_as_float64, images, scrambled, without_inductor

create = pytest.importorskip("tools.count_bytes", reason="it needs timm and torchvision").create
timm = pytest.importorskip("timm")

LONG, SLOW = pytest.mark.long, pytest.mark.slow
ROOT = Path(__file__).parents[2]
MOBILENET, EFFICIENTNET, V4 = "mobilenet_v2", "timm/efficientnet_b0", "timm/mobilenetv4_conv_medium"
FORWARD, BACKWARD, STATISTICS = "fused_forward", "fused_backward", "statistics_backward"
WHOLE = [FORWARD] * 3 + [BACKWARD, STATISTICS, STATISTICS], [FORWARD]
GATED = [FORWARD] * 3 + [BACKWARD, BACKWARD, STATISTICS], ["pooling_forward", FORWARD]
TWO_DEPTHWISE = [FORWARD] * 4 + [BACKWARD, *[STATISTICS] * 3], [FORWARD] * 2


@SLOW
@pytest.mark.parametrize(
    ("name", "path", "channels", "kinds"),
    [
        (MOBILENET, "features.2", 16, WHOLE),
        ("mobilenet_v3_large", "features.4", 24, GATED),
        ("timm/tf_efficientnet_b0", "blocks.1.0", 16, GATED),
        (V4, "blocks.1.1", 80, TWO_DEPTHWISE),
    ],
)
def test_a_block_matches_float64_over_several_steps(name, path, channels, kinds, triton_backend, launched):
    model, (training, inference) = scrambled(create(name).get_submodule(path)).double(), kinds
    with without_inductor():
        assert_as_float64(model, [images(2, channels, 6, 6) for _ in range(2)])
    assert launched.kinds == [*training, *training, *inference]


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("name", "kinds", "last"),
    [
        pytest.param("mobilenetv2_100.ra_in1k", WHOLE, True, marks=LONG),
        pytest.param("mobilenetv2_100.ra_in1k", WHOLE, False, marks=SLOW),
        pytest.param("efficientnet_b0.ra_in1k", GATED, True, marks=SLOW),
        pytest.param("efficientnet_b0.ra_in1k", GATED, False, marks=SLOW),
    ],
)
def test_a_pretrained_block_matches_float64_under_inductor(
    name, kinds, last, simulator, triton_backend, launched, monkeypatch
):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    try:
        model = timm.create_model(name, pretrained=True)
    except Exception as error:
        warnings.warn(
            f"The weights of {name} cannot be loaded, so random ones serve: {error!r}", stacklevel=1
        )
        model = scrambled(timm.create_model(name))
    with torch.no_grad():
        batches = [
            model.eval().blocks[:2](model.bn1(model.conv_stem(torch.randn(2, 3, 24, 24)))) for _ in range(2)
        ]
    layout = torch.channels_last if last else torch.contiguous_format
    batches = [batch.to("cuda", memory_format=layout) for batch in batches]
    assert_as_float64(model.blocks[1][1].cuda(), batches, tolerance=1e-4, options={"compile_threads": 1})
    assert launched.kinds == [*kinds[0], *kinds[0], *kinds[1]]
    ran = collections.Counter(launch.kernel for launch in simulator.launches)
    assert (ran["pointwise_backward"], ran["fused_backward"], ran["merge_moments"]) == (4, 2, 4)
    assert ran["pointwise_product"] >= 4


@SLOW
@pytest.mark.parametrize(
    ("name", "layers", "first_norms", "pointwise"),
    [(MOBILENET, 17, 17, 33), (EFFICIENTNET, 16, 16, 31), ("efficientnet_b0", 16, 16, 31), (V4, 30, 14, 31)],
)
def test_every_depthwise_layer_is_fused_with_its_norms_and_its_1x1_layers(
    name, layers, first_norms, pointwise
):
    """MobileNetV4's other layers begin a block, and so read a residual sum or share their input with one."""
    compiled = torch.compile(create(name), backend="tconv")
    rows = tconv.explain(compiled, torch.randn(2, 3, 64, 64), target="sm_90").rows
    forward = [row for row in rows if row.kernel == "fused_forward"]
    assert len({row.layer for row in forward}) == layers == len({row.layer for row in rows}) - pointwise
    assert len({row.layer for row in rows if row.kernel == "pointwise_backward"}) == pointwise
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
