"""Libraries' models give torch's outputs and gradients through the kernels, in float64."""

import copy

import pytest
import torch

import tconv
from tests.models.support import PASSES, SHORT_PASSES, step

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("triton_backend")]
long = pytest.mark.long


def mobilenet(whole):
    from torchvision.models import mobilenet_v2

    blocks = {} if whole else {"inverted_residual_setting": [[1, 8, 1, 1], [2, 8, 2, 2]]}
    return mobilenet_v2(num_classes=4, dropout=0.0, **blocks)


def convnext(whole):
    from torchvision.models.convnext import CNBlockConfig, ConvNeXt, convnext_tiny

    # The usual scale of 1e-6 would hide a block's errors.
    settings = {"num_classes": 4, "stochastic_depth_prob": 0.0, "layer_scale": 1.0}
    stages = [CNBlockConfig(8, 16, 1), CNBlockConfig(16, None, 1)]
    return convnext_tiny(**settings) if whole else ConvNeXt(stages, **settings)


def resnext(whole):
    from torchvision.models.resnet import Bottleneck, ResNet, resnext50_32x4d

    if whole:
        return resnext50_32x4d(num_classes=4)
    return ResNet(Bottleneck, [1, 1, 1, 1], num_classes=4, groups=2, width_per_group=4)


def assert_same_through(reach, model, x, device, launched, layers, passes=PASSES):
    """Returns what `reach` does."""
    model, x = model.to(device, torch.float64), x.to(device, torch.float64)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            # The last ones see two values each. With the usual eps, one ulp in x moves torch's own
            # gradients in their fifth digit.
            module.eps = 0.1
    expected, outcome = step(copy.deepcopy(model), x), reach(model)
    assert not launched
    torch.testing.assert_close(step(model, x), expected)
    assert sorted(launched.kinds) == sorted(passes * layers)
    return outcome


@pytest.mark.parametrize(
    ("build", "whole", "layers", "kernel", "layout"),
    [
        (mobilenet, False, 3, "depthwise", torch.contiguous_format),
        (convnext, False, 2, "depthwise", torch.contiguous_format),
        (resnext, False, 4, "gemm", torch.channels_last),
        pytest.param(mobilenet, True, 17, "depthwise", torch.channels_last, marks=long),
        pytest.param(convnext, True, 18, "depthwise", torch.channels_last, marks=pytest.mark.slow),
        pytest.param(resnext, True, 16, "gemm", torch.channels_last, marks=pytest.mark.slow),
    ],
)
def test_torchvision(build, whole, layers, kernel, layout, device, launched):
    model, x = build(whole).to(memory_format=layout), torch.randn(2, 3, 32, 32).to(memory_format=layout)
    report = assert_same_through(tconv.convert, model, x, device, launched, layers)
    assert [row.outcome for row in report.rows] == ["converted"] * layers
    assert all(plan.candidate.family.name.startswith(kernel) for plan in launched)


def test_torchvisions_feature_extractor_finds_a_converted_layer_by_its_name(launched):
    from torchvision.models.feature_extraction import create_feature_extractor

    model, x, names = convnext(whole=False), torch.randn(1, 3, 8, 8), ["features.1.0.block.0"]
    expected = create_feature_extractor(model, names)(x)
    tconv.convert(model)
    torch.testing.assert_close(create_feature_extractor(model, names)(x), expected)
    assert launched.kinds == ["fprop"]


def test_timms_tensorflow_padding_is_skipped_by_convert_and_reached_by_enable(device, launched):
    import timm

    def reach(model):
        tconv.enable()
        return tconv.convert(model)

    model = timm.create_model("tf_efficientnet_b0", features_only=True, out_indices=[2])
    stages = torch.nn.Sequential(model.conv_stem, model.bn1, *model.blocks[:3])
    x = torch.randn(1, 3, 18, 18).to(memory_format=torch.channels_last)
    report = assert_same_through(reach, stages, x, device, launched, 5)
    assert [row.reason.split()[0] for row in report.rows if row.reason] == ["Conv2dSame"] * 2


def test_mambas_mixer_bypasses_its_layer_and_is_reached_by_enable(device, launched):
    from transformers import MambaConfig
    from transformers.models.mamba.modeling_mamba import MambaMixer

    def reach(mixer):
        tconv.convert(mixer)
        report = tconv.explain(mixer, torch.randn(2, 6, 8, dtype=torch.float64, device=device))
        tconv.enable()
        return report

    mixer = MambaMixer(MambaConfig(hidden_size=8, state_size=4, num_hidden_layers=1), layer_idx=0)
    report = assert_same_through(reach, mixer, torch.randn(2, 6, 8), device, launched, 1, SHORT_PASSES)
    assert {row.layer for row in report.rows} == {"conv1d"}
    assert all("tconv.enable()" in row.reason and "causal.install()" in row.reason for row in report.rows)


def test_hifigan_with_its_weight_norm(device, launched):
    from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

    config = SpeechT5HifiGanConfig(
        model_in_dim=8,
        upsample_initial_channel=32,
        upsample_rates=[8, 2],
        upsample_kernel_sizes=[16, 4],
        resblock_kernel_sizes=[3],
        resblock_dilation_sizes=[[1, 3]],
        initializer_range=0.1,
    )
    model = SpeechT5HifiGan(config)
    model.apply_weight_norm()
    report = assert_same_through(tconv.convert, model, torch.randn(2, 5, 8), device, launched, 2)
    assert [row[:3] for row in report.rows] == [(f"upsampler.{n}", "transposed", "converted") for n in (0, 1)]
