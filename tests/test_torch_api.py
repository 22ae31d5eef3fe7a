"""A later torch may rename any private name. tconv then still imports, and is right or says why not."""

import subprocess
import sys
import types
import warnings

import pytest
import torch
import torch.nn.functional as F

import tconv
from tconv import torch_api
from tconv.errors import UnsupportedError
from tests.oracle import Case, check

pytestmark = pytest.mark.oldest

CASE = Case((2, 4, 9), (4, 1, 3), padding=1, groups=4, activation="prelu")
HAVE_AN_EQUAL = [
    "_C._is_any_autocast_enabled",
    "_C._get_fp32_precision_getter",
    "_C._get_deterministic_algorithms",
    "_C._get_cudnn_deterministic",
    "_C._set_grad_enabled",
    "_C._current_graph_task_id",
    "_C._autograd",
    "_C._will_engine_execute_node",
    "_C._dispatch_has_kernel_for_dispatch_key",
    "_C._dynamo",
    "_disable_dynamo",
    "autograd._is_checkpoint_valid",
    "ops.aten._prelu_kernel_backward",
]
MEAN_TORCH = ["_C._are_functorch_transforms_active", "_C._len_torch_dispatch_stack", "_C._has_storage"]


class Without:
    """An object less one attribute. torch's own code still has it, as it would under the new name."""

    def __init__(self, real, path):
        self.__dict__.update(real=real, path=path.split(".", 1))

    def __getattr__(self, name):
        if self.path == [name]:
            raise AttributeError(name)
        value = getattr(self.real, name)
        return Without(value, self.path[1]) if name == self.path[0] else value


@pytest.mark.parametrize("name", HAVE_AN_EQUAL)
def test_the_kernels_serve_without_a_name_that_has_an_equal(name, fake_gpu, launched, monkeypatch):
    monkeypatch.setattr(torch_api, "torch", Without(torch, name))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check(CASE, "cpu")
    assert set(launched.kinds) == {"fprop", "dgrad", "wgrad", "backward"}
    x, w, *rest = CASE.tensors("cpu")
    ours, torchs = (run(x, w, *rest).square().sum() for run in (CASE.run, CASE.reference))
    torch.testing.assert_close(*(torch.autograd.grad(own, x, create_graph=True) for own in (ours, torchs)))


def test_the_kernels_serve_without_the_level_of_forward_mode(launched, triton_backend, monkeypatch):
    monkeypatch.setattr(torch_api, "forward_ad", types.SimpleNamespace())
    torch_api._warn_of_fallback.cache_clear()
    with pytest.warns(UserWarning, match="has no _current_level, so tconv takes a slower way") as caught:
        check(CASE, "cpu")
    assert len(caught) == 1
    assert sorted(launched.kinds) == ["dgrad", "fprop", "wgrad"]


@pytest.mark.parametrize("name", MEAN_TORCH)
def test_torch_serves_with_one_warning_without_a_name_that_has_none(name, fake_gpu, launched, monkeypatch):
    monkeypatch.setattr(torch_api, "torch", Without(torch, name))
    torch_api._warn_of_fallback.cache_clear()
    with pytest.warns(UserWarning, match=f"has no {name[3:]}, so tconv leaves layers to torch") as caught:
        check(CASE, "cpu")
    assert (len(caught), launched) == (1, [])


def test_what_has_no_fallback_names_the_cause(monkeypatch):
    monkeypatch.setattr(torch_api, "torch", Without(torch, "cuda._sleep"))
    with pytest.raises(UnsupportedError, match="has no _sleep, which tconv needs to time kernels"):
        torch_api.idle_gpu(1)


def test_enable_that_cannot_work_leaves_torch_as_it_was(monkeypatch):
    monkeypatch.setattr(
        torch_api, "decomposition_of", lambda own, of=torch_api.decomposition_of: of(object())
    )
    with pytest.raises(UnsupportedError, match="has no _op_dk"):
        tconv.enable()
    monkeypatch.undo()
    seen = []
    monkeypatch.setattr(tconv.dispatch, "observers", [lambda *call: seen.append(call)])
    with tconv.models.interception.observing(lambda *call: None):
        pass
    F.conv1d(torch.ones(1, 2, 4), torch.ones(2, 1, 3), groups=2)
    assert not seen


PROGRAM = """
import torch
expected = torch.nn.Conv1d(2, 2, 3, groups=2)
x = torch.randn(1, 2, 8)
y = expected(x).relu()
del torch._C._is_any_autocast_enabled, torch._C._TorchDispatchModeKey, torch.autograd._is_checkpoint_valid
del torch._disable_dynamo, torch.nn.modules.conv._ConvNd._conv_forward, torch.nn.modules.conv._ConvNd
for layer in (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d):
    layer.forward = lambda self, x, run=layer._conv_forward: run(self, x, self.weight, self.bias)
    del layer._conv_forward
import tconv
layer = tconv.nn.Conv1d(2, 2, 3, groups=2, activation="relu")
layer.load_state_dict(expected.state_dict())
assert torch.allclose(layer(x), y)
print(tconv.convert(expected).rows[0].outcome)
"""


def test_tconv_imports_and_its_layers_are_right_without_the_names_that_its_modules_need():
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], text=True) == "converted\n"
