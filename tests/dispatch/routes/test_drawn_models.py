"""Whichever way a plain model is handed to tconv, a training step leaves what it left before."""

import contextlib
import copy
import dataclasses
import warnings

import pytest
import torch

import tconv
from tests.dispatch.routes.drawn_models import drawn_step

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore:Using padding='same'")]
QUICK = range(4)
SEEDS = [
    pytest.param(own, marks=pytest.mark.long if own in QUICK else pytest.mark.slow) for own in range(300)
]


def outcomes(step, route):
    """Of two steps. The first races, and the second meets warm layers."""
    model = copy.deepcopy(step.model)
    if "converted" in route:
        tconv.convert(model)
    torch._dynamo.reset()
    backend = next((own for own in ("inductor", "tconv") if own in route), None)
    call = torch.compile(model, backend=backend, options={"compile_threads": 1}) if backend else model
    with tconv.enable() if "enable" in route else contextlib.nullcontext():
        return [step.run(model, call) for _ in range(2)]


def fault_on(step, route, expected):
    tolerance = 1e-3 if step.batch.dtype is torch.float32 else 1e-9
    try:
        torch.testing.assert_close(outcomes(step, route), expected, rtol=tolerance, atol=tolerance)
    except torch.AcceleratorError:
        raise
    except (AssertionError, RuntimeError) as error:
        return f"{route}: {' '.join(str(error).split())[:400]}"
    return None


def judged(step, route):
    """The fault, if any. Inductor alone may save a tensor that is changed, where eager torch does not."""
    expected = outcomes(step, "plain")
    fault = fault_on(step, route, expected)
    if not fault or route in ("converted", "enable") or not fault_on(step, "inductor", expected):
        return fault
    if step.afterwards:
        return judged(dataclasses.replace(step, afterwards=""), route)
    warnings.warn(f"Inductor fails alone, so {route} is not judged", stacklevel=1)
    return None


@pytest.mark.parametrize("seed", SEEDS)
def test_values_gradients_buffers_and_strides_are_torchs(seed, device, simulator, monkeypatch):
    step, torch_wins = drawn_step(seed, device), seed % 4 == 3
    monkeypatch.setenv("CUDASIM_TORCH_CONV_US", "0" if torch_wins else "500")
    for route in (
        "converted",
        "enable",
        "converted, inductor",
        "converted, tconv" if seed % 3 == 2 else "tconv",
    ):
        simulator.launches.clear()
        assert (fault := judged(step, route)) is None, f"{fault}\n{step}"
        ours = [own for own in simulator.launches if not own.kernel.startswith("triton_")]
        assert ours or torch_wins, f"no kernel ran: {route}\n{step}"


@pytest.mark.parametrize(
    "seed", [pytest.param(own, marks=pytest.mark.slow if own else pytest.mark.long) for own in range(40)]
)
def test_so_are_those_of_an_inverted_residual(seed, device, simulator, monkeypatch):
    """Odd seeds race, and the others have every kernel serve."""
    step = drawn_step(seed, device, is_inverted=True)
    monkeypatch.setenv("CUDASIM_TORCH_CONV_US", "500")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with tconv.options(backend="auto" if seed % 2 else "triton"):
        assert (fault := judged(step, "converted, tconv" if seed % 3 == 2 else "tconv")) is None, (
            f"{fault}\n{step}"
        )
    kernels = {own.kernel for own in simulator.launches if not own.kernel.startswith("triton_")}
    assert "pointwise_backward" in kernels if seed == 0 else kernels, f"{kernels}\n{step}"
