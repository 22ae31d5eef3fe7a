import concurrent.futures
import threading

import pytest
import torch
import torch.nn.functional as F
from torch.nn.functional import conv1d as imported_before_enable
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tconv
from tests.dispatch.support import plant_losses
from tests.models.support import PASSES, SHORT_PASSES, depthwise, network, step

pytestmark = pytest.mark.oldest


@pytest.fixture(autouse=True)
def kernels_on_every_thread(cache):
    tconv.configure(backend="triton")


def operands(rank=1, dtype=torch.float32):
    shapes = ((2, 4, *[4] * rank), (4, 1, *[2] * rank), (4,))
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def before_and_after(run):
    expected = run()
    tconv.enable()
    torch.testing.assert_close(run(), expected)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("conv", {"stride": 2, "padding": 1, "dilation": 2}),
        ("conv", {"padding": "same"}),
        ("conv_transpose", {"stride": 2, "output_padding": 1, "dilation": 2}),
    ],
)
def test_each_of_torchs_functions_is_caught(name, arguments, rank, launched):
    tensors = operands(rank, torch.float64)

    def run():
        y = getattr(F, f"{name}{rank}d")(*tensors, groups=4, **arguments)
        return y, torch.autograd.grad(y.square().sum(), tensors)

    before_and_after(run)
    assert sorted(launched.kinds) == sorted(
        SHORT_PASSES if rank == 1 and "stride" not in arguments else PASSES
    )
    assert launched[0].problem.geometry.rank == rank


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("alias", [imported_before_enable, torch.conv1d, torch.ops.aten.conv1d])
def test_every_alias_is_caught_in_every_mode(alias, mode, launched):
    x, w, _ = operands()
    with mode():
        before_and_after(lambda: alias(x[0], w, groups=4))
    assert launched.kinds == ["fprop"]


def test_a_transposed_call_with_every_default_is_caught(launched):
    x, w, _ = operands()
    before_and_after(lambda: F.conv_transpose1d(x, w))
    assert launched.kinds == ["dgrad"]


def test_disable_undoes_any_number_of_enables(launched):
    x, w, _ = operands()
    for change, count in ((tconv.disable, 0), (tconv.enable, 1), (tconv.enable, 2), (tconv.disable, 2)):
        change()
        F.conv1d(x, w, groups=4)
        assert len(launched) == count
    assert not torch._C._dispatch_has_kernel_for_dispatch_key("aten::conv1d", "AutogradCPU")


def test_gpu_tensors_are_caught_too(enabled):
    assert torch._C._dispatch_has_kernel_for_dispatch_key("aten::conv_transpose3d.input", "AutogradCUDA")


def test_a_backward_pass_outlives_disable(enabled, launched):
    y = F.conv1d(*operands(), groups=4)
    tconv.disable()
    y.sum().backward()
    assert launched.kinds == SHORT_PASSES


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoints_recomputation_is_caught(reentrant, launched):
    layer, x = depthwise(), torch.randn(1, 4, 5, requires_grad=True)

    def run():
        x.grad = layer.weight.grad = None
        checkpoint(lambda x: layer(x).tanh(), x, use_reentrant=reentrant).sum().backward()
        return x.grad, layer.weight.grad

    before_and_after(run)
    assert launched.kinds == ["fprop", *SHORT_PASSES]


def test_a_thread_that_was_started_earlier_is_caught(launched):
    layer, x = depthwise(), torch.randn(1, 4, 5)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        before_and_after(lambda: pool.submit(step, layer, x).result())
    assert launched.kinds == SHORT_PASSES


def test_switching_while_other_threads_convolve_is_safe():
    tconv.configure(backend="auto")
    (x, w, _), done = operands(), threading.Event()
    expected = F.conv1d(x, w, groups=4)

    def convolve():
        while not done.is_set():
            assert torch.equal(F.conv1d(x, w, groups=4), expected)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        workers = [pool.submit(convolve) for _ in range(2)]
        for _ in range(30):
            tconv.enable()
            F.conv1d(x, w, groups=4)
            tconv.disable()
        done.set()
        assert [worker.result() for worker in workers] == [None, None]


@pytest.mark.cuda
@pytest.mark.parametrize("converted", [False, True])
def test_the_fallback_does_not_recurse(converted, device, launched, monkeypatch, request):
    """The race calls torch for its reference and its rival, and torch then wins it."""
    tconv.configure(backend="auto")
    timed = plant_losses(monkeypatch)
    layer, x = depthwise(device=device), torch.randn(1, 4, 5, device=device)
    expected = step(layer, x)
    calls = request.getfixturevalue("observed")
    if converted:
        tconv.convert(layer)
    tconv.enable()
    for _ in range(2):
        torch.testing.assert_close(step(layer, x), expected)
    assert sum(not call.is_backward for call in calls) == 2
    # Each pass is raced once, and its kernel runs only for that check.
    assert (
        sorted(problem.kind for problem in timed) == sorted(launched.kinds) == sorted([*PASSES, "backward"])
    )


class Tagged(torch.Tensor):
    pass


def counted(x, w):
    with FlopCounterMode(display=False) as counter:
        F.conv1d(x, w, groups=4)
    return counter.get_total_flops()


LEFT_TO_TORCH = {
    "dense": lambda x, w: F.conv1d(x, w.expand(4, 4, 2)),
    "complex": lambda x, w: F.conv1d(x * 1j, w * 1j, groups=4),
    "integer": lambda x, w: F.conv1d((9 * x).long(), (9 * w).long(), groups=4),
    "subclass": lambda x, w: F.conv1d(x.as_subclass(Tagged), w, groups=4),
    "meta": lambda x, w: F.conv1d(x.to("meta"), w.to("meta"), groups=4).shape,
    "vmap": lambda x, w: torch.vmap(lambda x: F.conv1d(x, w, groups=4))(x),
    "dispatch mode": counted,
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("case", LEFT_TO_TORCH)
def test_other_calls_pass_through(case, mode, launched):
    x, w, _ = operands()
    with mode():
        before_and_after(lambda: LEFT_TO_TORCH[case](x, w))
    assert not launched


def test_torch_funcs_gradients_pass_through(launched):
    x, w, _ = operands()
    before_and_after(lambda: torch.func.grad(lambda x: F.conv1d(x, w, groups=4).sum())(x))
    assert not launched


@pytest.mark.parametrize(
    "arguments", [{"padding": "causal"}, {"padding": "same", "stride": 2}, {"padding": -1}, {"dilation": 9}]
)
def test_what_torch_refuses_is_still_refused(arguments, enabled):
    with pytest.raises(RuntimeError, match=r"(?i)padding"):
        F.conv1d(*operands(), groups=4, **arguments)


@pytest.mark.parametrize("padding", [1, "same"])
def test_autocast_comes_first(padding, enabled, launched):
    x, w, bias = operands()
    with torch.autocast("cpu"):
        y = F.conv1d(x, w, bias, padding=padding, groups=4)
    y.sum().backward()
    assert [plan.problem.dtype for plan in launched] == 2 * [torch.bfloat16]
    assert w.grad.dtype == torch.float32


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore:.*LeafSpec")
def test_traced_graphs_are_as_they_would_have_been(launched):
    model, x = network(), torch.randn(1, 3, 4, 4)

    def graphs():
        torch.compiler.reset()
        torch.compile(model, backend="aot_eager", fullgraph=True)(x).sum().backward()
        exported = torch.export.export(model, (x,))
        traced = torch.jit.trace(model, x, check_trace=False).inlined_graph
        programs = (exported, exported.run_decompositions())
        return [node.kind() for node in traced.nodes()], [program.graph_module.code for program in programs]

    expected = graphs()
    tconv.enable()
    assert graphs() == expected
    assert not launched


def test_a_call_between_compiled_graphs_is_caught_and_not_compiled(enabled, launched):
    (x, w, _), graphs = operands(), []

    @torch.compiler.disable(recursive=False)
    def left_out(x):
        return F.conv1d(x, w, groups=4)

    torch.compile(lambda x: left_out(x.sin()).cos(), backend=lambda graph, _: graphs.append(graph) or graph)(
        x
    )
    assert (launched.kinds, len(graphs)) == (["fprop"], 2)


def test_as_a_block_it_lasts_until_the_block_ends(launched):
    def is_reached():
        launched.clear()
        F.conv1d(torch.ones(1, 2, 4), torch.ones(2, 1, 3), groups=2)
        return bool(launched)

    with pytest.raises(KeyError), tconv.enable():
        with tconv.enable():
            assert is_reached()
        assert is_reached()
        raise KeyError
    assert not is_reached()


@pytest.mark.long
def test_a_trace_while_it_is_enabled_costs_later_graphs_no_gradients():
    layer, x = torch.nn.Conv2d(2, 2, 1), torch.randn(1, 2, 3, 3)
    torch.ops.aten.conv2d.default._dispatch_cache.clear()
    with tconv.enable():
        torch.compile(lambda x: layer(x), backend="aot_eager")(x)
    torch.compile(lambda x: layer(x) * 1, backend="aot_eager")(x).sum().backward()
    torch.testing.assert_close(layer.bias.grad, torch.full((2,), 9.0))
