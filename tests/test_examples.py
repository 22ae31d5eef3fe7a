import pytest

from examples import train


@pytest.mark.kernel
@pytest.mark.long
def test_training_follows_torchs_loss_curve(device, launched):
    by_torch, by_tconv = train.loss_curves(device, steps=12)
    assert by_tconv == pytest.approx(by_torch, rel=1e-4)
    assert by_tconv[-1] < 0.6 * by_tconv[0]
    # The first layer's input needs no gradient.
    assert len(launched) == 12 * 8
    families = {plan.candidate.family.name for plan in launched}
    assert families == {"depthwise_tile", "depthwise_wgrad", "gemm_gather", "gemm_wgrad"}
