"""PyTorch's own samples for the six functions, through the kernels."""

import pytest
import torch

import tconv

pytestmark = pytest.mark.kernel

NAMES = [f"{name}{rank}d" for name in ("conv", "conv_transpose") for rank in (1, 2, 3)]


def op_info(name):
    pytest.importorskip("expecttest", reason="torch.testing._internal needs it")
    # Importing it would freeze torch.backends' flags for the other tests.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.backends, "disable_global_flags", lambda: None)
        from torch.testing._internal.common_methods_invocations import op_db
    return next(op for op in op_db if op.name == f"nn.functional.{name}")


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * ("3d" in name)) for name in NAMES]
)
def test_samples_give_torchs_outputs_and_gradients(name, device, launched, triton_backend):
    op = op_info(name)
    samples = list(op.sample_inputs(device, torch.float64, requires_grad=True))
    for sample in samples:
        leaves = [value for value in (sample.input, *sample.args) if isinstance(value, torch.Tensor)]
        ours, theirs = (f(sample.input, *sample.args, **sample.kwargs) for f in (getattr(tconv, name), op.op))
        torch.testing.assert_close(ours, theirs)
        gradient = torch.randn_like(theirs)
        torch.testing.assert_close(
            *(torch.autograd.grad(output, leaves, gradient) for output in (ours, theirs))
        )
    assert len(launched) == 3 * len(samples) > 0


@pytest.mark.parametrize("name", NAMES[:3])
def test_error_samples_are_refused(name, device, triton_backend):
    samples = [error.sample_input for error in op_info(name).error_inputs(device)]
    # "same" at any stride is an extension here.
    samples = [
        sample
        for sample in samples
        if sample.kwargs.get("padding") != "same" or "stride" not in sample.kwargs
    ]
    assert samples
    for sample in samples:
        with pytest.raises(RuntimeError) as caught:
            getattr(tconv, name)(sample.input, *sample.args, **sample.kwargs)
        assert isinstance(caught.value, ValueError)
