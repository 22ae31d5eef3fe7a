"""Kernels under torch.compile and torch.export, whether `tconv.autotune` has them or `tconv.adopt`."""

import pytest
import torch
import torch._functorch.config
import triton
import triton.language as tl
from torch.utils.checkpoint import checkpoint

import tconv
from tests.user_kernel.spy import said

pytestmark = [pytest.mark.cuda, pytest.mark.oldest, pytest.mark.filterwarnings("ignore:tconv rejects")]


@pytest.fixture(params=["decorated", "adopted"])
def tuned(request, library):
    torch.compiler.reset()
    if request.param == "adopted":
        tconv.adopt()
    decorator = tconv.autotune if request.param == "decorated" else triton.autotune

    def tuned(function=library.plain, configs=None, do_bench=library.timer, **options):
        return decorator(configs or library.blocks(16, 32, 64), ["n"], do_bench=do_bench, **options)(function)

    return tuned


def compiled(function, **options):
    """Also gives the graphs."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    return torch.compile(function, backend=backend, **options), graphs


def operator_of(kernel, library):
    def twice(x: torch.Tensor) -> torch.Tensor:
        return library.doubled(torch.library.wrap_triton(kernel), x)

    return torch.library.triton_op("own::wrapped", twice, mutates_args=())


def test_one_graph_serves_each_size_its_own_checked_winner(tuned, library):
    def prune(configs, named, **keywords):
        return configs[1:]

    kernel = tuned(configs=library.blocks(8, 16, 32, 64), prune_configs_by={"early_config_prune": prune})
    step, graphs = compiled(lambda x: library.doubled(kernel, x + 1) - 2, fullgraph=True, dynamic=True)
    for n in (100, 40):
        torch.testing.assert_close(step(x := library.randn(n)), 2 * x)
    assert (len(graphs), [config.kwargs["BLOCK"] for config in kernel.cache.values()]) == (1, [32, 32])


@triton.jit
def shifted(x, out, spare, n, shift, BLOCK: tl.constexpr, WHOLE: tl.constexpr, SIGN: tl.constexpr):
    """Only its last config writes to `spare`."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = SIGN * tl.load(x + at, (at < n) | WHOLE) + shift
    if BLOCK == 32:
        tl.store(spare + at, tl.load(spare + at, at < n), at < n)
    tl.store(out + at, values, at < n)


def test_heuristics_on_either_side_and_an_update_in_place_make_no_break(tuned, library):
    beneath = triton.heuristics({"WHOLE": lambda given: given["n"] % given["BLOCK"] == 0})(shifted)
    kernel = triton.heuristics({"SIGN": lambda given: -1})(tuned(beneath, library.blocks(16, 32)))

    def update(x, spare):
        kernel[library.over(len(x))](x, x, spare, len(x), shift=0.5)
        return x * 1

    step, graphs = compiled(update)
    expected = 0.5 - (x := library.randn(48))
    assert step(x, library.randn(48)).equal(expected) and x.equal(expected)
    (graph,) = graphs
    assert "launch_kernel_3" in graph.code


WIDTH = [8]


@pytest.mark.parametrize(
    "heuristic",
    [
        lambda given: WIDTH[0],
        lambda given: given["num_warps"] * 4,
        lambda given: 16 if given["x"].requires_grad else 64,
    ],
    ids=["a global", "the warps", "requires_grad"],
)
def test_a_heuristic_and_its_grid_stay_in_step(heuristic, tuned, library):
    configs = [triton.Config({}, num_warps=warps) for warps in (2, 8)]
    kernel = tuned(triton.heuristics({"BLOCK": heuristic})(library.plain), configs)
    step, graphs = compiled(lambda x: library.doubled(kernel, x * 1), fullgraph=True)
    for WIDTH[0] in (32, 8):
        assert step(x := library.randn(100).requires_grad_()).equal(2 * x)
    assert (kernel.best_config.num_warps, "launch_kernel" in graphs[0].code) == (8, True)


def test_a_graph_outlives_a_change_of_the_configs_and_a_release(tuned, library):
    kernel = tuned()
    step, graphs = compiled(lambda x: library.doubled(kernel, x))
    for change in (lambda: None, lambda: setattr(kernel, "configs", library.blocks(8)), tconv.release):
        change()
        assert (step(x := library.randn(100)).equal(2 * x), kernel.best_config.kwargs) == (
            True,
            {"BLOCK": 32},
        )
    assert len(graphs) == 1


@pytest.mark.parametrize("is_whole", [False, True])
def test_a_configs_hook_runs_outside_the_graph_if_it_can(is_whole, tuned, library):
    hooked = []
    kernel = tuned(configs=library.blocks(16, 32, 64, pre_hook=lambda given: hooked.append(given["BLOCK"])))
    step, graphs = compiled(lambda x: library.doubled(kernel, x * 1) * 1, fullgraph=is_whole)
    assert step(x := library.randn(100)).equal(2 * x)
    assert (hooked[-1], "launch_kernel" in graphs[0].code) == (32, is_whole)


def test_a_whole_graph_keeps_what_a_hook_writes_and_refuses_a_resize(tuned, library):
    def compiled_with(hook):
        torch.compiler.reset()
        kernel = tuned(configs=library.blocks(16, 32, pre_hook=hook))
        return compiled(lambda x: library.doubled(kernel, own := x + 1) + own, fullgraph=True)

    step, graphs = compiled_with(lambda given: given["x"].fill_(3))
    assert (step(library.randn(100)).tolist(), "launch_kernel_2" in graphs[0].code) == ([9] * 100, True)
    with pytest.raises(RuntimeError, match="resizes a tensor"):
        compiled_with(lambda given: given["out"].resize_(200))[0](library.randn(100))


def test_host_code_that_reads_best_config_gets_this_launchs(tuned, library):
    def by_length(call, quantiles):
        """The smaller block wins for the shorter input."""
        (programs, *_) = library.timer(call, quantiles)
        return [{3: 1, 2: 2, 7: 2, 4: 1}[programs]] * 3

    kernel = tuned(library.partial_sums, library.blocks(16, 32), by_length)

    def total(x):
        kernel[library.over(len(x))](x * 1, parts := x.new_full((7,), 1000), len(x))
        return parts[: triton.cdiv(len(x), kernel.best_config.kwargs["BLOCK"])].sum()

    step, _ = compiled(total)
    for n in (40, 100, 40, 100):
        torch.testing.assert_close(step(x := library.randn(n)), x.sum())
    assert [config.kwargs["BLOCK"] for config in kernel.cache.values()] == [16, 32]


@pytest.mark.parametrize("way", ["function", "checkpoint", "cond"])
def test_the_check_holds_within_what_dynamo_traces_as_a_graph_of_its_own(way, tuned, library):
    kernel = tuned()

    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return library.doubled(kernel, x)

        @staticmethod
        def backward(context, gradient):
            return library.doubled(kernel, gradient.contiguous())

    def step(x):
        if way == "cond":
            return torch.cond(x.abs().sum() > 0, lambda x: library.doubled(kernel, x), lambda x: -x, (x,))
        return Twice.apply(x) if way == "function" else checkpoint(Twice.apply, x, use_reentrant=False)

    result = compiled(step, fullgraph=True)[0](x := library.randn(100).requires_grad_(way != "cond"))
    assert (result.equal(2 * x), kernel.best_config.kwargs) == (True, {"BLOCK": 32})
    assert way == "cond" or torch.autograd.grad(result.sum(), x)[0].tolist() == [2] * 100


@pytest.mark.parametrize("way", ["wrap_triton", "triton_op"])
def test_in_eager_code_torchs_wrappers_change_nothing(way, tuned, library):
    kernel, x = tuned(), library.randn(100)
    wrapped = torch.library.wrap_triton(kernel)
    result = operator_of(kernel, library)(x) if way == "triton_op" else library.doubled(wrapped, x)
    assert (result.equal(2 * x), kernel.best_config.kwargs) == (True, {"BLOCK": 32})


def configs_in(program):
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

    (number,) = (node.kwargs["kernel_idx"] for node in program.graph.nodes if "kernel_idx" in node.kwargs)
    return [config.kwargs["BLOCK"] for config in kernel_side_table.get_kernel(number).configs]


def test_an_exported_program_holds_the_stored_winner_alone(tuned, library, caplog):
    kernel, x = tuned(), library.randn(100)

    class Twice(torch.nn.Module):
        def forward(self, x):
            return library.doubled(kernel, x)

    with said() as messages:
        assert configs_in(torch.export.export(Twice(), (x,), strict=True)) == [16, 32, 64]
    assert "tconv checks none: it has no entry" in "".join([*messages, caplog.text])
    library.served(kernel)
    assert configs_in(torch.export.export(Twice(), (x,), strict=True)) == [32]


@pytest.mark.long
def test_inductor_runs_the_operator_and_a_triton_op_follows_a_new_entry(library, tmp_path):
    def programs_of(step):
        torch.compiler.reset()
        assert torch.compile(step, fullgraph=True)(x).equal(2 * x)
        return next(own.grid[0] for own in reversed(library.cudasim.launches) if own.kernel == "plain")

    tconv.adopt()
    kernel, x = library.tuned(), library.randn(100)
    assert programs_of(lambda x: library.doubled(kernel, x * 1) * 1) == 4
    assert programs_of(operator := operator_of(kernel, library)) == 4
    with tconv.options(cache=tmp_path / "other"):
        library.served(
            library.tuned(do_bench=lambda *given, **named: [1 / library.timer(*given, **named)[0]] * 3)
        )
        assert programs_of(operator) == 7
