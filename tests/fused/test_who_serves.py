"""The race, the cache, `record` and `explain`, for fused passes."""

import json

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tconv
from tconv import memos
from tconv.cache.store import open_store
from tconv.errors import ArgumentError, KernelError
from tconv.hardware.device import rates, target
from tconv.ops import op_of, task_of
from tconv.ops.conv.layer import PASSES
from tconv.ops.conv_norm.task import ConvNormTask
from tconv.runtime.select import select
from tconv.tuning.entries import entry_for
from tconv.workloads import workload
from tests import commands
from tests.dispatch.support import plant_times
from tests.fused.support import assert_as_float64, block, fused_layer, images, scrambled, without_inductor

FUSED = ["fused_forward", "fused_backward"]
CARD = target("sm_90")


def doubles():
    """On a GPU, torch's float64 convolution gives NCHW, so a block is fused only if its input lies so too."""
    return images(2, 4, 5, 5, last=False, device="cuda")


def kernel_us(times, problem):
    """torch takes 1000 us, and so does any kernel that is not named."""
    layout = "last" if problem.kind in FUSED and problem.spec.channels_last else ""
    return float(times.get(f"{problem.kind}_{layout}", times.get(problem.kind, 1000)))


@pytest.fixture
def set_times(simulator, monkeypatch):
    return lambda **times: plant_times(monkeypatch, lambda problem: kernel_us(times, problem))


def serving(layer, **times):
    """The fused passes that serve, once every problem that they are weighed against has an entry."""
    options = tconv.settings.current()._replace(on_miss="error")
    problems = [layer.problem(name) for name in layer.passes]
    for problem in problems:
        if problem.kind in FUSED:
            unfused = op_of(problem).unfused(problem)
            related = [*(part for _, part in unfused.parts), *(required[2] for required in unfused.requires)]
            problems += [other for other in related if other not in problems]
        task = task_of(problem)
        entry = entry_for(task, CARD, "measured", task.default(CARD), trials=1)
        open_store(options.cache).put(entry._replace(triton_us=kernel_us(times, problem), torch_us=1000.0))
    return [
        problem.kind
        for problem in map(layer.problem, layer.passes)
        if select(op_of(problem), problem, CARD, options).candidate
    ]


@pytest.mark.parametrize(
    ("times", "layout", "expected"),
    [
        (
            {"fused_forward": 500, "fused_backward": 500, "fprop": 600, "dgrad": 800, "wgrad": 800},
            "nhwc",
            FUSED,
        ),
        ({"fused_forward": 500, "fused_backward": 500, "fprop": 400}, "nhwc", []),
        ({"fused_forward": 500, "fused_backward": 500, "dgrad": 700, "wgrad": 700}, "nhwc", FUSED[:1]),
        ({"fused_forward": 1100, "fused_backward": 500}, "nhwc", []),
        ({"fused_forward": 500, "fused_backward": 500, "fused_forward_last": 1100}, "nchw", []),
    ],
)
def test_a_pass_serves_only_if_it_beats_the_best_plain_route_in_each_layout(times, layout, expected):
    assert serving(fused_layer((1, 2, 4, 4), layout=layout), **times) == expected


@pytest.mark.parametrize(("lead", "expected"), [(0.9, []), (1.1, FUSED[:1])])
def test_a_forward_pass_alone_must_repay_making_the_input_again(lead, expected):
    layer = fused_layer((1, 2, 4, 4))
    again_us = 2 * layer.problem("fused_forward").x_bytes / rates(CARD).memory_bytes
    assert serving(layer, fprop=500, fused_forward=500 - lead * again_us) == expected


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("times", "kinds"),
    [
        pytest.param({"fused_forward": 100}, ["fused_forward"], marks=pytest.mark.long),
        pytest.param({"fused_forward": 100, "fused_backward": 100}, FUSED, marks=pytest.mark.slow),
        pytest.param({}, [], marks=pytest.mark.slow),
    ],
)
def test_the_graph_follows_the_race(times, kinds, set_times, launched):
    set_times(**times)
    model, x = scrambled(block()).double().cuda(), doubles()
    with without_inductor():
        assert_as_float64(model, [x], ["train"])
        launched.clear()
        assert_as_float64(model, [x], ["train"])
    assert launched.kinds == kinds


@pytest.mark.cuda
@pytest.mark.long
def test_the_reference_serves_if_a_kernel_fails_once_it_is_in_the_graph(set_times, launched, monkeypatch):
    def fail(*_):
        raise KernelError("planted")

    set_times(fused_forward=100, fused_backward=100)
    model, x = scrambled(block()).double().cuda(), doubles()
    with without_inductor():
        assert_as_float64(model, [x], ["train"])
        memos.forget()
        launched.clear()
        monkeypatch.setattr(ConvNormTask, "bind", fail)
        with pytest.warns(UserWarning, match="to torch: its cached config .*planted"):
            assert_as_float64(model, [x], ["train"])
    assert launched == []


def network():
    return nn.Sequential(nn.Conv2d(3, 4, 1), *block(), nn.Conv2d(4, 4, 7, padding=3, groups=4), nn.SiLU())


def test_explain_says_what_is_fused_and_why_not():
    compiled = torch.compile(network(), backend="tconv")
    rows = tconv.explain(compiled, torch.randn(2, 3, 8, 8), target="sm_90").rows
    assert [(row.layer, row.pass_) for row in rows] == [
        *(("0", "fused_forward"), ("0", "statistics_backward")),
        *(("3", name) for name in FUSED),
        *(("6", name) for name in PASSES),
    ]
    assert [row.kernel for row in rows[2:4]] == FUSED
    assert "fused as norm+relu6+conv+statistics" in rows[2].reason
    assert "not an undilated 3x3 or 5x5" in rows[4].reason
    plain = tconv.explain(torch.compile(network()), torch.randn(2, 3, 8, 8), target="sm_90").rows
    assert [row.pass_ for row in plain] == [*PASSES] * 2


@pytest.mark.oldest
@pytest.mark.long
def test_observing_leaves_the_real_compile_its_gradients_and_its_static_sizes(triton_backend):
    model, sizes = scrambled(network()).double(), []
    tconv.explain(torch.compile(model, backend="tconv"), images(3, 3, 4, 4))
    with without_inductor():
        assert_as_float64(model, [images(2, 3, 4, 4)], ["train"])
    torch.compile(model, backend=lambda graph, inputs: sizes.extend(inputs) or graph)(images(2, 3, 4, 4))
    assert sizes and not any(isinstance(size, torch.SymInt) for size in sizes)


@pytest.mark.slow
def test_a_checkpointed_block_is_recorded(tmp_path):
    model = block()
    with tconv.record(path := tmp_path / "step.json"):
        run = torch.compile(lambda x: checkpoint(model, x * 2, use_reentrant=False), backend="tconv")
        run(images(2, 4, 5, 5).float().requires_grad_()).sum().backward()
    # Inductor moves the weight for the forward pass alone.
    assert [list(layer.passes) for layer in workload.read(path)] == [[*PASSES], FUSED, ["forward"]]


@pytest.mark.slow
def test_explain_does_not_advise_convert_for_a_layer_that_no_graph_holds():
    rows = tconv.explain(torch.compile(block(momentum=None), backend="tconv"), torch.randn(2, 4, 5, 5)).rows
    assert len(rows) == 3 and all("has not taken it" in row.reason for row in rows)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("is_summed", "kernel"),
    [(False, "fused_forward"), pytest.param(True, "depthwise_tile", marks=pytest.mark.slow)],
)
def test_a_frozen_norm_that_inductor_would_join_to_a_sum_earns_no_lead(is_summed, kernel, set_times):
    class Branch(nn.Sequential):
        def forward(self, x):
            return super().forward(x) + x if is_summed else super().forward(x)

    set_times(fprop=500, fused_forward=500 - 1e-6)
    with torch.no_grad():
        report = tconv.explain(
            torch.compile(Branch(*block()[2:4]).eval().cuda(), backend="tconv"),
            images(1, 4, 4, 4, device="cuda").float(),
        )
    assert [row.kernel for row in report.rows] == [kernel]


@pytest.mark.cuda
@pytest.mark.slow
def test_a_biased_layer_is_deployed_with_no_miss_and_a_file_without_it_is_warned_of(
    set_times, inline_workers, tmp_path
):
    set_times(fused_forward=100)
    model, x = (
        scrambled(block(bias=True)[2:4]).double().cuda(),
        doubles().requires_grad_(),
    )
    for name, run in (("plain", model), ("fused", torch.compile(model, backend="tconv"))):
        with tconv.options(backend="torch"), tconv.record(path := tmp_path / "step.json"):
            run(x).square().sum().backward()
        commands.tconv("tune", path, "--trials", 1)
        commands.tconv("cache", "export", tmp_path / f"{name}.json")
    with without_inductor():
        with tconv.options(cache=tmp_path / "fused.json", on_miss="error", strict=True):
            assert_as_float64(model, [x.detach()], ["train"])
        with tconv.options(cache=tmp_path / "plain.json"), pytest.warns(UserWarning, match="fused_forward"):
            assert_as_float64(model, [x.detach()], ["train"])


@pytest.mark.cuda
@pytest.mark.long
def test_a_recorded_step_is_tuned_and_deployed_with_no_miss(set_times, launched, inline_workers, tmp_path):
    timed = set_times(fused_forward=100, fused_backward=100)
    model, x = scrambled(block()).double().cuda(), doubles()
    with tconv.options(backend="torch"), tconv.record(path := tmp_path / "step.json"):
        torch.compile(model, backend="tconv")(x).sum().backward()
    fused = [layer for layer in json.loads(path.read_text())["layers"] if "norm_before" in layer]
    assert [(layer["layout"], layer["passes"], layer["modules"]) for layer in fused] == [
        (layout, FUSED, ["2"]) for layout in ("contiguous", "channels_last")
    ]
    commands.tconv("tune", path, "--trials", 2)
    commands.tconv("cache", "export", tuned := tmp_path / "tuned.json")
    configs = [entry.config for entry in open_store(str(tuned)).entries() if entry.key.kind in FUSED]
    timed.clear()
    with tconv.options(cache=tuned, on_miss="error", strict=True), without_inductor():
        assert_as_float64(model, [x], ["train"])
        launched.clear()
        assert_as_float64(model, [x], ["train"])
    assert launched.kinds == FUSED and timed == [] and len(configs) == 4
    assert all(plan.candidate.config in configs for plan in launched)


@pytest.mark.cuda
@pytest.mark.slow
def test_warm_up_races_the_fused_passes(set_times):
    timed = set_times(fused_forward=100, fused_backward=100)
    compiled, x = torch.compile(block().cuda(), backend="tconv"), images(2, 4, 5, 5, device="cuda").float()
    report = tconv.warm_up(compiled, x)
    assert [(row.kernel, row.triton_us) for row in report.rows] == [(name, 100) for name in FUSED]
    timed.clear()
    with without_inductor():
        compiled(x).sum().backward()
    assert timed == []


@pytest.mark.slow
def test_a_fused_layer_is_tuned_without_a_gpu_too(tmp_path):
    layer = {
        "input": [8, 40, 40, 40],
        "weight": [40, 1, 3, 3],
        "groups": 40,
        "padding": 1,
        "norm_before": "silu",
    }
    (path := tmp_path / "layer.json").write_text(json.dumps(layer))
    assert [row["family"] for row in commands.rows("tune", path, "--trials", 2)] == FUSED


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"taps": 7}, "not an undilated 3x3 or 5x5"),
        ({"stride": 3}, "stride is not 1 or 2"),
        ({"norm_before": "gelu"}, "norm_before 'gelu' is unknown"),
        ({"norm_after": "bacth"}, "did you mean 'batch'"),
        ({"activation": "relu"}, "relu cannot follow"),
        ({"offset": 1}, "its input is a view"),
        (
            {"passes": "forward"},
            "the passes are fused_forward, fused_backward and statistics_backward, not forward",
        ),
        ({"norm_after": "running", "passes": "fused_backward"}, "are fused_forward and pooling_forward, not"),
        ({"norm_before": None, "norm_after": None, "passes": "fused_forward"}, "needs norm_before or"),
    ],
)
def test_a_workload_names_what_cannot_be_fused(fields, cause):
    with pytest.raises(ArgumentError, match=cause):
        fused_layer(**fields)
