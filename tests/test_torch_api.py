"""The private names that `torch_api` and `dynamo_api` use exist in this release of torch."""

import ast
import importlib
import inspect
import operator
import re

import pytest
import torch

from tconv import dynamo_api, torch_api

pytestmark = pytest.mark.oldest

# The names that the source reads from a variable, and so does not spell out from `torch` on.
THROUGH_VARIABLES = [
    "torch.Tensor._base",
    "torch.Tensor._is_view",
    "torch.Tensor._is_zerotensor",
    "torch._C._TorchDispatchModeKey.FAKE",
    "torch._C._TorchDispatchModeKey.FUNCTIONAL",
    "torch._C._TorchDispatchModeKey.PROXY",
    "torch._C._conv_determine_backend_memory_format",
    "torch._C._dynamo.eval_frame._FrameAction.SKIP",
    "torch._C._dynamo.eval_frame._FrameExecStrategy",
    "torch._C._dynamo.eval_frame.set_code_exec_strategy",
    "torch._C._dynamo.guards.TensorGuards.check",
    "torch._C._select_conv_backend",
    "torch._dynamo.eval_frame._callback_from_stance",
    "torch._dynamo.guards.GuardBuilder.EQUALS_MATCH",
    "torch._dynamo.guards.install_guard",
    "torch._dynamo.pgo._CODE_STATE",
    "torch._dynamo.source.AttrSource",
    "torch._dynamo.symbolic_convert.InstructionTranslator.import_source",
    "torch._dynamo.symbolic_convert.tls",
    "torch.autograd.forward_ad._current_level",
    "torch.library.Library._destroy",
    "torch.nn.Conv1d._conv_forward",
    "torch.nn.modules.module._global_forward_hooks",
    "torch.nn.modules.module._global_forward_pre_hooks",
    "torch.ops.aten.conv1d.default._dispatch_cache",
    "torch.ops.aten.conv1d.default._op_dk",
]


def spelt_out_in(module):
    nodes = ast.walk(ast.parse(inspect.getsource(module)))
    paths = (ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute))
    return {path for path in paths if re.fullmatch(r"torch(\.\w+)+", path)}


def test_the_private_names_exist():
    importlib.import_module("torch._dynamo")
    paths = spelt_out_in(torch_api) | spelt_out_in(dynamo_api)
    assert "torch.cuda._sleep" in paths
    for path in (*sorted(paths), *THROUGH_VARIABLES):
        operator.attrgetter(path.removeprefix("torch."))(torch)
    for name in torch_api._INDUCTOR_MODULES:
        torch_api.inductor(name)
    for stage in ("joint_graph", "post_grad"):
        torch_api.last_patterns(stage)
    layer = torch.nn.Conv1d(1, 1, 3, padding=1)
    assert list(torch_api.pads_of(layer)) == [1, 1]
    assert not torch_api.has_hooks(layer) and not torch_api.buffers_of(layer)
