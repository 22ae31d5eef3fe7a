"""torch.compile, the registered operators behind it, and torch.export."""

import dataclasses
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad

import tconv
from tconv.cache.store import Store
from tests.dispatch.support import plant_losses
from tests.oracle import Case

pytestmark = pytest.mark.oldest

DEPTHWISE = Case((2, 4, 7, 6), (4, 1, 3, 3), stride=2, padding=[(1, 0), 1], groups=4)
TRANSPOSED = Case((2, 4, 5), (4, 3, 3), "conv_transpose", stride=2, padding=[(1, 0)], groups=2)
CASES = [
    DEPTHWISE,
    dataclasses.replace(DEPTHWISE, activation="silu", layout="contiguous"),
    dataclasses.replace(DEPTHWISE, activation="leaky_relu", bias=False),
    dataclasses.replace(TRANSPOSED, activation="prelu"),
]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def results(run, tensors):
    output = run(*tensors)
    return output, torch.autograd.grad(output.sin().sum(), tensors)


def operators(counter):
    return {str(node.target) for graph in counter.graphs for node in graph.graph.nodes}


@pytest.mark.kernel
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("case", CASES)
@torch._dynamo.config.patch(error_on_recompile=True)
def test_the_kernels_run_in_one_graph_forward_and_backward(case, dynamic, device, launched, triton_backend):
    compiled = torch.compile(
        lambda *tensors: case.run(*tensors), fullgraph=True, dynamic=dynamic, backend="aot_eager"
    )
    shapes = [(5, 4, *(11, 8)[: case.rank]), (2, 4, *(14, 9)[: case.rank])]
    for shape in shapes[: 1 + dynamic]:
        tensors = dataclasses.replace(case, input=shape).tensors(device)
        launched.clear()
        ours = results(compiled, tensors)
        problems = [plan.problem._replace(spec=None) for plan in launched]
        torch.testing.assert_close(ours, results(case.reference, tensors), rtol=1e-4, atol=1e-4)
        launched.clear()
        assert ours[0].stride() == results(case.run, tensors)[0].stride()
        assert len(problems) == 3
        assert problems == [plan.problem._replace(spec=None) for plan in launched]


@pytest.mark.long
@pytest.mark.kernel
def test_inductor(device, launched, triton_backend):
    def model(x, w, bias):
        x = tconv.conv2d(x * 2, w, bias, 2, "same", groups=4, activation="silu")
        return tconv.conv_transpose2d(x + 1, w, bias, 2, groups=4).relu_()

    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for size in (9, 12):
        tensors = dataclasses.replace(DEPTHWISE, input=(2, 4, size, 7)).tensors(device)
        launched.clear()
        ours = results(compiled, tensors)
        assert len(launched) == 6
        torch.testing.assert_close(ours, results(model, tensors), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("backend", ["triton", pytest.param("torch wins", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("case", CASES)
def test_opcheck(case, backend, device, launched, monkeypatch):
    if backend == "triton":
        tconv.configure(backend="triton")
    else:
        plant_losses(monkeypatch)
    calls = []

    class Calls(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), named=None):
            if function.namespace == "tconv":
                calls.append((function, arguments))
            return function(*arguments, **(named or {}))

    def observed(graph, inputs):
        def run(*tensors):
            with Calls():
                return graph(*tensors)

        return run

    tensors = case.tensors(device)
    output = torch.compile(lambda *tensors: case.run(*tensors), backend=observed, fullgraph=True)(*tensors)
    with Calls():
        output.sum().backward()
    names = ["copy"] * (case.op == "conv") + ["one_pass", "gradients"]
    assert [str(function) for function, _ in calls] == [f"tconv.{name}.default" for name in names]
    for function, arguments in calls:
        has_derivatives = function is not torch.ops.tconv.gradients.default
        leaves = [
            value.detach().requires_grad_(has_derivatives) if torch.is_tensor(value) else value
            for value in arguments
        ]
        assert list(torch.library.opcheck(function, leaves).values()) == ["SUCCESS"] * 4


def test_the_operator_has_second_derivatives(launched, triton_backend):
    case = Case((1, 2, 5), (2, 1, 2), groups=2, dtype="float64", activation="silu")
    compiled = torch.compile(lambda *tensors: case.run(*tensors), backend="eager", fullgraph=True)
    assert torch.autograd.gradgradcheck(compiled, case.tensors("cpu"), fast_mode=True)
    assert set(launched.kinds) == {"fprop", "dgrad", "wgrad", "backward"}


def test_a_change_of_options_is_followed_and_nothing_else_compiles_again(launched):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda *tensors: DEPTHWISE.run(*tensors), backend=counter, fullgraph=True)
    tensors = DEPTHWISE.tensors("cpu")
    for _ in range(2):
        results(compiled, tensors)
        assert not launched
        with tconv.options(backend="triton"):
            output = compiled(*tensors)
        output.sum().backward()
        assert launched.kinds == ["fprop", "dgrad", "wgrad"]
        launched.clear()
        with ThreadPoolExecutor(1) as other_thread:
            other_thread.submit(compiled, *tensors).result()
    assert counter.frame_count == 2


def test_autocast(launched, triton_backend):
    compiled = torch.compile(lambda *tensors: DEPTHWISE.run(*tensors), backend="aot_eager", fullgraph=True)
    tensors = DEPTHWISE.tensors("cpu")
    with torch.autocast("cpu", torch.bfloat16):
        ours, eager = (results(run, tensors) for run in (compiled, DEPTHWISE.run))
    torch.testing.assert_close(ours, eager)
    assert [plan.problem.dtype for plan in launched] == [torch.bfloat16] * 6


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.long)])
def test_the_fallback_is_traced_as_torchs_operators(dynamic):
    counter = CompileCounterWithBackend("aot_eager")
    for case in CASES[1::2]:
        compiled = torch.compile(case.run, fullgraph=True, dynamic=dynamic, backend=counter)
        tensors = case.tensors("cpu")
        torch.testing.assert_close(*(results(run, tensors) for run in (compiled, case.run)))
    assert not [name for name in operators(counter) if "tconv" in name]


@pytest.mark.cuda
@pytest.mark.parametrize("losers", [{"fprop", "dgrad"}, {"fprop", "dgrad", "wgrad"}])
def test_a_layer_that_torch_has_won_is_traced_as_torchs(losers, device, cache, monkeypatch):
    plant_losses(monkeypatch, losers)
    case, seen = dataclasses.replace(DEPTHWISE, activation="silu"), []
    tensors = case.tensors(device)
    for _ in range(2):
        torch.compiler.reset()
        counter = CompileCounterWithBackend("aot_eager")
        compiled = torch.compile(case.run, fullgraph=True, backend=counter)
        torch.testing.assert_close(*(results(run, tensors) for run in (compiled, case.reference)))
        seen.append("tconv.one_pass" in operators(counter))
    assert seen == [True, "wgrad" not in losers]
    assert len(Store(cache).entries()) == 3


@pytest.mark.cuda
def test_vmap_and_complex_numbers_are_traced_as_torchs(device, launched):
    x, w = torch.randn(3, 1, 2, 6, device=device), torch.randn(2, 1, 3, device=device)

    def model(x, w):
        mapped = torch.vmap(lambda x: tconv.conv1d(x, w, groups=2))(x)
        return mapped, tconv.conv1d(x[0] * 1j, w * 1j, groups=2)

    torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(x, w), model(x, w))
    assert not launched


@pytest.mark.cuda
def test_forward_mode_is_never_dropped(device):
    x, tangent, w = (torch.randn(shape, device=device) for shape in ((1, 2, 6), (1, 2, 6), (2, 1, 3)))

    def derivative(x, tangent):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(tconv.conv1d(forward_ad.make_dual(x, tangent), w, groups=2)).tangent

    compiled = torch.compile(derivative, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(x, tangent), torch.conv1d(tangent, w, groups=2))


@pytest.mark.long
def test_compiled_autograd_runs_an_eager_calls_kernels(launched, triton_backend):
    case = dataclasses.replace(TRANSPOSED, activation="silu")
    tensors = case.tensors("cpu")
    loss = case.run(*tensors).sin().sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    expected = results(case.reference, tensors)[1]
    torch.testing.assert_close([tensor.grad for tensor in tensors], expected, rtol=1e-4, atol=1e-4)
    assert len(launched) == 3


class Line(torch.nn.Module):
    def __init__(self, function, **arguments):
        super().__init__()
        self.function, self.arguments = function, arguments
        self.weight = torch.nn.Parameter(torch.randn(4, 1, 4))

    def forward(self, x):
        return self.function(x, self.weight, groups=4, **self.arguments)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*deprecated")
@pytest.mark.parametrize("tool", ["trace", "export"])
@pytest.mark.parametrize(
    "layer",
    [
        Line(tconv.conv1d, stride=2, padding=1),
        Line(tconv.conv1d, padding="same"),
        Line(tconv.conv1d, stride=3, padding="causal"),
        Line(tconv.conv1d, stride=3, rounding="ceil"),
        Line(tconv.conv_transpose1d, stride=2, padding=1, output_padding=1),
        Line(tconv.conv_transpose1d, stride=3, padding=[(0, 2)]),
        Line(tconv.conv_transpose1d, stride=2, padding="same"),
    ],
)
def test_a_graph_serves_other_lengths(layer, tool):
    x = torch.randn(2, 4, 16)
    if tool == "trace":
        graph = torch.jit.trace(layer, x)
    else:
        graph = torch.export.export(
            layer, (x,), dynamic_shapes=[{2: torch.export.Dim("n", min=12, max=99)}]
        ).module()
    for length in (13, 14, 15, 30):
        x = torch.randn(2, 4, length)
        torch.testing.assert_close(graph(x), layer(x))


def test_strided_same_padding_exports_for_any_length():
    layer, length = Line(tconv.conv1d, stride=2, padding="same"), torch.export.Dim.DYNAMIC
    graph = torch.export.export(layer, (torch.randn(2, 4, 16),), dynamic_shapes=[{2: length}]).module()
    for x in (torch.randn(2, 4, 13), torch.randn(2, 4, 30)):
        torch.testing.assert_close(graph(x), layer(x))


@pytest.mark.parametrize("backend", ["auto", "triton"])
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_a_batch_that_depends_on_data(backend, launched):
    tconv.configure(backend=backend)
    x, w, bias = DEPTHWISE.tensors("cpu")
    compiled = torch.compile(
        lambda mask: DEPTHWISE.run(x[mask], w, bias), fullgraph=True, backend="aot_eager"
    )
    mask = torch.tensor([False, True])
    torch.testing.assert_close(compiled(mask), DEPTHWISE.reference(x[mask], w, bias))
    assert len(launched) == (backend == "triton")


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(4, 1, 3, 3))

    def forward(self, x):
        x = tconv.conv2d(x, self.weight, padding=1, groups=4, activation="relu")
        return tconv.conv_transpose2d(x, self.weight, stride=2, groups=4)


@pytest.mark.parametrize("strict", [False, True])
def test_export_gives_atens_convolutions(strict, triton_backend):
    layer, x = Layer(), torch.randn(2, 4, 5, 5)
    program = torch.export.export(layer, (x,), dynamic_shapes=[{0: torch.export.Dim("batch")}], strict=strict)
    targets = [str(node.target) for node in program.graph.nodes if node.op == "call_function"]
    assert targets == ["aten.conv2d.default", "aten.relu.default", "aten.conv_transpose2d.input"]
    x = torch.randn(3, 4, 5, 5)
    torch.testing.assert_close(program.module()(x), layer(x))


@pytest.mark.long
def test_an_exported_model_runs_without_tconv(tmp_path):
    torch.export.save(torch.export.export(Layer(), (torch.randn(2, 4, 5, 5),)), tmp_path / "layer.pt2")
    script = (
        "import sys, torch; sys.modules['tconv'] = None; "
        "print(*torch.export.load('layer.pt2').module()(torch.randn(2, 4, 5, 5)).shape)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "2 4 11 11\n"
