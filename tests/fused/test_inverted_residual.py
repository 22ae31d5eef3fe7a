"""The 1x1 layers and squeeze-excite round a fused depthwise layer: what joins, and who serves."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tconv
from tconv.cache.store import open_store
from tconv.ops import task_of
from tconv.tuning.task import Task
from tconv.tuning.timing import Quartiles
from tests import commands
from tests.dispatch.support import plant_times
from tests.fused.support import (
    Excite,
    assert_as_float64,
    block,
    images,
    inverted_residual,
    pointwise_layer,
    scrambled,
    without_inductor,
)

LONG, SLOW = pytest.mark.long, pytest.mark.slow
TRAIN = ["train"]
EXPANDS, PROJECTS = "conv+statistics", "norm+relu6+conv"
DEPTHWISE, GATED = "norm+relu6+conv+statistics", "norm+relu6+gate+conv"


@pytest.fixture(autouse=True)
def compiler():
    with without_inductor():
        yield


def ran(launched):
    """Each pass, with its filter's side and what joined it."""
    steps = [
        (plan.problem.kind, plan.problem.geometry.kernel[0], str(plan.problem.fusion)) for plan in launched
    ]
    launched.clear()
    return steps


def forward(*fusions):
    return [
        ("fused_forward", 3 if fusion.startswith("norm+relu6+conv+") else 1, fusion) for fusion in fusions
    ]


WHOLE = forward(EXPANDS, DEPTHWISE, PROJECTS)
WHOLE += [
    ("fused_backward", 1, PROJECTS),
    ("statistics_backward", 3, DEPTHWISE),
    ("statistics_backward", 1, EXPANDS),
]


@pytest.mark.oldest
@pytest.mark.parametrize("last", [True, pytest.param(False, marks=SLOW)])
def test_the_whole_block_trains_through_the_kernels_and_infers_with_torchs_1x1_layers(
    last, triton_backend, launched
):
    assert_as_float64(
        scrambled(inverted_residual(bias=True)).double(), [images(2, 3, 5, 6, last=last) for _ in range(2)]
    )
    assert ran(launched) == [*WHOLE, *WHOLE, *forward("norm+relu6+conv+norm")]


@pytest.mark.oldest
@pytest.mark.long
def test_squeeze_excite_joins_as_a_gate_and_in_inference_as_a_mean(triton_backend, launched):
    assert_as_float64(
        scrambled(inverted_residual(excite=True)).double(), [images(2, 3, 5, 6)], ["train", "infer"]
    )
    assert ran(launched) == [
        *forward(EXPANDS, DEPTHWISE, GATED),
        *(("fused_backward", 1, GATED), ("fused_backward", 3, PROJECTS), ("statistics_backward", 1, EXPANDS)),
        *(("pooling_forward", 3, "norm+relu6+conv+norm"), *forward("gate+conv")),
    ]


@SLOW
@pytest.mark.parametrize(
    ("squeeze", "is_pooled"),
    [
        (nn.AdaptiveAvgPool2d(1), True),
        (lambda x: torch.mean(x, dim=[-1, -2])[..., None, None], True),
        (lambda x: x.mean(2, keepdim=True).amax(3, keepdim=True), False),
        (lambda x: x.mul_(2).mean((2, 3), keepdim=True), False),
    ],
)
def test_only_a_planes_mean_is_pooled(squeeze, is_pooled, triton_backend, launched):
    model = scrambled(inverted_residual())
    model[6] = Excite(6, squeeze)
    assert_as_float64(model.double(), [images(2, 3, 5, 6)], ["infer"])
    assert launched.kinds == (["pooling_forward", "fused_forward"] if is_pooled else ["fused_forward"])


@SLOW
@pytest.mark.parametrize(
    ("excite", "expected"),
    [(False, ["norm+relu6+conv", PROJECTS]), (True, ["norm+relu6+conv", GATED])],
)
def test_a_frozen_norm_joins_the_projecting_layer(excite, expected, triton_backend, launched):
    assert_as_float64(scrambled(inverted_residual(excite=excite)).double(), [images(2, 3, 5, 6)], ["frozen"])
    assert [fusion for _, _, fusion in ran(launched)] == [*expected, *expected[::-1]]


@SLOW
@pytest.mark.parametrize("excite", [False, True])
@pytest.mark.parametrize("frozen", [[0], [3], [7], [0, 1, 3, 4], [0, 1, 3, 4, 7]])
def test_some_layers_may_be_frozen(frozen, excite, triton_backend, launched):
    model = scrambled(inverted_residual(excite=excite, bias=True)).double()
    for at in frozen:
        model[at].requires_grad_(False)
    assert_as_float64(model, [images(2, 3, 5, 6)], TRAIN)
    assert launched.kinds[:3] == ["fused_forward"] * 3


@SLOW
def test_a_1x1_layer_between_two_depthwise_ones_shares_both_norms(triton_backend, launched):
    model = scrambled(nn.Sequential(*block(4)[2:], nn.Conv2d(4, 6, 1), *block(6))).double()
    assert_as_float64(model, [images(2, 4, 5, 6)], TRAIN * 2)
    backward = [
        ("fused_backward", 3, PROJECTS),
        ("statistics_backward", 1, DEPTHWISE),
        ("statistics_backward", 3, EXPANDS),
    ]
    assert ran(launched)[-3:] == backward


class Wired(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run, self.parts = run, scrambled(inverted_residual(excite=True))

    def forward(self, x):
        return self.run(x, self.parts)


def _tapped(x, parts):
    expanded = parts[0](x)
    inner = parts[1:6](expanded)
    return parts[7](inner) + (inner + expanded)[:, :3]


def _rescaled_in_between(x, parts):
    inner = parts[:6](x)
    gate = parts[6].layer(inner.mean((2, 3), keepdim=True)).sigmoid()
    parts[4].bias.data.add_(1)
    return parts[7](inner * gate)


WAYS = {
    "second readers": _tapped,
    "a stride": lambda x, parts: F.conv2d(
        parts[1:6](F.conv2d(x, parts[0].weight, stride=2)), parts[7].weight, padding=1
    ),
    "a gate for each pixel": lambda x, parts: parts[7](parts[1:6](parts[0](x) * 2) * x[:, :1]),
}


@pytest.mark.parametrize(
    "way", [pytest.param(name, marks=SLOW if at else LONG) for at, name in enumerate(WAYS)]
)
def test_what_does_not_match_stays_torchs(way, triton_backend, launched):
    assert_as_float64(Wired(WAYS[way]).double(), [images(2, 3, 5, 6)], TRAIN)
    assert ran(launched) == [*forward(DEPTHWISE), ("fused_backward", 3, PROJECTS)]


@SLOW
def test_a_norm_that_changes_before_the_gate_stays_where_it_is(triton_backend, launched):
    assert_as_float64(Wired(_rescaled_in_between).double(), [images(2, 3, 5, 6)], TRAIN * 2)
    assert GATED not in [fusion for _, _, fusion in ran(launched)]


def _without_gradients(x, parts):
    x = parts[:4](x)
    with torch.no_grad():
        x = parts[4:6](x)
    return parts[6:](x)


def _with_a_frozen_trunk(x, parts):
    with torch.no_grad():
        x = parts[:6](x)
    return parts[6:](x)


@pytest.mark.parametrize(
    "run", [pytest.param(_with_a_frozen_trunk, marks=LONG), pytest.param(_without_gradients, marks=SLOW)]
)
def test_no_gradient_reaches_a_norm_that_ran_under_no_grad(run, triton_backend, launched):
    assert_as_float64(Wired(run).double(), [images(2, 3, 5, 6)], TRAIN)
    assert launched.kernels == ["pointwise_product", "depthwise_slide"]


def test_a_lone_dense_layer_is_neither_taken_nor_shown(triton_backend, launched):
    model = nn.Sequential(
        nn.Conv2d(3, 6, 1), nn.BatchNorm2d(6), nn.ReLU(), nn.Conv2d(6, 3, 1), inverted_residual()
    )
    rows = tconv.explain(
        torch.compile(model, backend="tconv"), images(2, 3, 4, 4).float(), target="sm_90"
    ).rows
    assert [(row.layer, row.pass_, row.kernel) for row in rows] == [
        *(
            ("4.0", "fused_forward", "pointwise_product"),
            ("4.0", "statistics_backward", "pointwise_backward"),
        ),
        *(("4.3", "fused_forward", "fused_forward"), ("4.3", "statistics_backward", "fused_backward")),
        *(("4.7", "fused_forward", "pointwise_product"), ("4.7", "fused_backward", "pointwise_backward")),
    ]


@SLOW
@pytest.mark.parametrize("excite", [False, True])
def test_a_checkpointed_block_updates_its_statistics_once(excite, triton_backend, launched):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return (
                checkpoint(self[0], x, use_reentrant=False) if torch.compiler.is_compiling() else self[0](x)
            )

    model = Checkpointed(scrambled(inverted_residual(excite=excite))).double()
    assert_as_float64(model, [images(2, 3, 5, 7)], TRAIN * 2)
    assert launched.kernels.count("pointwise_backward") == 4


@SLOW
@pytest.mark.parametrize(("last", "passes"), [(True, 4), (False, 0)])
def test_where_batch_sizes_vary_a_1x1_layer_must_be_channels_last(last, passes, triton_backend, launched):
    model, batches = inverted_residual(excite=True), [images(size, 3, 5, 7, last=last) for size in (2, 4)]
    with torch._dynamo.config.patch(recompile_limit=1):
        assert_as_float64(scrambled(model).double(), batches, TRAIN * 2, dynamic=True)
    assert launched.kernels.count("pointwise_backward") == passes


def on_a_gpu(excite=False):
    model = scrambled(inverted_residual(excite=excite, activation=nn.SiLU)).cuda()
    return model, images(2, 3, 5, 6, device="cuda", dtype=torch.float32)


def plant(monkeypatch, slow=(), **times):
    """Kernels that fuse take 100 us, torch 1000, and so do the plain kernels and those that are `slow`."""

    def kernel_us(problem):
        is_slow = (problem.kind, problem.geometry.kernel[0]) in slow or not hasattr(problem, "fusion")
        return (
            1000 if is_slow else times.get(problem.kind, 50 if problem.kind == "statistics_backward" else 100)
        )

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return plant_times(monkeypatch, kernel_us)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("slow", "times", "expected"),
    [
        pytest.param([("fused_backward", 1)], {}, "F1 F3 F1 B3 S1", marks=LONG),
        pytest.param([("fused_forward", 1)], {}, "F3 B3", marks=SLOW),
        pytest.param([("fused_forward", 3)], {}, "", marks=SLOW),
        pytest.param([("fused_backward", 3)], {}, "F1 F3 F1 B1", marks=SLOW),
        pytest.param([], {"statistics_backward": 150}, "F1 F3 F1 B1 B3 S1", marks=SLOW),
    ],
)
def test_a_pass_serves_only_if_it_wins_and_so_do_those_that_it_builds_on(
    slow, times, expected, simulator, monkeypatch, launched
):
    plant(monkeypatch, slow, **times)
    model, x = on_a_gpu()
    for _ in range(2):
        launched.clear()
        assert_as_float64(model, [x], TRAIN, tolerance=1e-3)
    letters = {"fused_forward": "F", "fused_backward": "B", "statistics_backward": "S"}
    assert " ".join(f"{letters[kind]}{taps}" for kind, taps, _ in ran(launched)) == expected


@pytest.mark.cuda
@pytest.mark.parametrize(("conv_us", "product_us"), [(10.0, 20.0), (20.0, 10.0)])
def test_the_rival_is_the_faster_of_cudnn_and_cublas(conv_us, product_us, simulator, monkeypatch):
    def convolves(call):
        with FlopCounterMode(display=False) as mode:
            call()
        return any("convolution" in str(name) for name in mode.get_flop_counts()["Global"])

    def time(task, calls, device, rounds):
        return [Quartiles(*[conv_us if convolves(call) else product_us] * 3) for call in calls]

    monkeypatch.setattr(Task, "time", time)
    layer = pointwise_layer(norm_before="relu", norm_after="batch")
    for task in (task_of(layer.problem(name)) for name in layer.passes):
        assert convolves(task.baseline(task.make_inputs(torch.device("cuda")))) == (conv_us < product_us)


@pytest.mark.cuda
@pytest.mark.slow
def test_a_recorded_block_is_deployed_and_so_is_a_file_without_the_new_passes(
    simulator, monkeypatch, launched, inline_workers, tmp_path
):
    timed, (model, x) = plant(monkeypatch), on_a_gpu()
    with tconv.options(backend="torch"), tconv.record(path := tmp_path / "step.json"):
        torch.compile(model, backend="tconv")(x.clone().requires_grad_()).sum().backward()
    dense = [layer for layer in json.loads(path.read_text())["layers"] if layer["groups"] == 1]
    assert [(layer["modules"], layer["passes"]) for layer in dense] == [
        (["0"], ["fused_forward", "statistics_backward"]),
        (["7"], ["fused_forward", "fused_backward"]),
    ]
    commands.tconv("tune", path, "--trials", 1)
    commands.tconv("cache", "export", whole := tmp_path / "whole.json")
    exported = json.loads(whole.read_text())
    exported["entries"] = [
        entry
        for entry in exported["entries"]
        if entry["problem"]["groups"] > 1 and entry["problem"]["kind"] != "statistics_backward"
    ]
    (older := tmp_path / "older.json").write_text(json.dumps(exported))
    timed.clear()
    for file, count in ((whole, 6), (older, 2)):
        with tconv.options(cache=file, on_miss="error", strict=True):
            for _ in range(2):
                launched.clear()
                assert_as_float64(model, [x], TRAIN, tolerance=1e-3)
        configs = [entry.config for entry in open_store(str(file)).entries()]
        assert len(launched) == count and all(plan.candidate.config in configs for plan in launched)
    assert timed == []
    with tconv.options(cache=older, backend="triton"):
        rows = tconv.explain(torch.compile(model, backend="tconv"), x).rows
    assert [row.pass_ for row in rows if row.kernel != "torch"] == ["fused_forward", "fused_backward"]
