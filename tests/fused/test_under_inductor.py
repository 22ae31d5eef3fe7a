"""The backend with Inductor behind it: the bytes that a step moves, and the values."""

import pytest
import torch
from torch import nn

import tconv
from tconv.graphs import choosing
from tconv.workloads import workload
from tests.fused.support import assert_as_float64, block, images, inverted_residual, scrambled
from tools.inductor_schedule import schedule

pytestmark = pytest.mark.usefixtures("triton_backend")
LONG, SLOW = pytest.mark.long, pytest.mark.slow


def bottleneck(inner=96):
    return nn.Sequential(
        nn.Conv2d(16, inner, 1, bias=False), *block(inner), nn.Conv2d(inner, 16, 1, bias=False)
    )


@pytest.mark.parametrize("last", [pytest.param(True, marks=LONG), pytest.param(False, marks=SLOW)])
@pytest.mark.parametrize(("training", "most", "alone"), [(True, 16.5, 22), (False, 2.3, 6)])
def test_the_tensors_that_a_block_moves(training, most, alone, last):
    model, x = block(32).bfloat16(), images(8, 32, 56, 56, last=last, dtype=torch.bfloat16)
    ours = schedule(model, x, training, backend="tconv")
    assert ours.operators == ["tconv.fused", *["tconv.fused_gradients"] * training]
    assert ours.bytes <= most * x.nbytes
    if last:
        assert schedule(model, x, training).bytes >= alone * x.nbytes


@pytest.mark.parametrize("training", [pytest.param(True, marks=LONG), pytest.param(False, marks=SLOW)])
def test_an_nchw_model_runs_the_operators_channels_last_with_no_copies_round_them(training):
    model, x = bottleneck().bfloat16(), images(8, 16, 28, 28, last=False, dtype=torch.bfloat16)
    rows = schedule(model, x, training, backend="tconv")
    last = schedule(model, x.contiguous(memory_format=torch.channels_last), training, backend="tconv")
    assert rows.is_channels_last and rows.layers_last == {True} and rows.operators == last.operators
    # The model's own input and output are copied, and their gradients. One copy of an inner tensor is 12.
    assert rows.bytes - last.bytes <= (8.1 if training else 4.1) * x.nbytes


@SLOW
@pytest.mark.parametrize("has_first_norm", [False, True])
def test_the_plain_backward_passes_of_a_fused_layer_follow_it_to_channels_last(has_first_norm, monkeypatch):
    monkeypatch.setattr(
        choosing, "_serving", lambda layer, *_: (["fused_forward"] * (not layer.spec.is_dense), [])
    )
    model, x = bottleneck().bfloat16(), images(8, 16, 28, 28, last=False, dtype=torch.bfloat16)
    model[1] = model[1] if has_first_norm else nn.Identity()
    rows = schedule(model, x, True, backend="tconv")
    last = schedule(model, x.contiguous(memory_format=torch.channels_last), True, backend="tconv")
    assert rows.count("tconv.fused", "tconv.gradients") == (1, 1) and rows.layers_last == {True}
    assert rows.bytes - last.bytes <= 8.1 * x.nbytes


@SLOW
@pytest.mark.parametrize(
    ("excite", "training", "most"), [(False, True, 12), (True, True, 18), (False, False, 4), (True, False, 4)]
)
def test_the_wide_tensors_that_an_inverted_residual_moves(excite, training, most):
    """In training a gate adds 6: a read for its mean, one for that mean's gradient, two for its own, and two
    more for dy, which Inductor then forms and stores.
    """
    model, x = inverted_residual(8, 192, excite).bfloat16(), images(8, 8, 56, 56, dtype=torch.bfloat16)
    assert schedule(model, x, training, backend="tconv").bytes <= (most + 1) * 24 * x.nbytes


@SLOW
def test_the_count_of_a_block_is_what_its_ptx_moves():
    """Its loads from L2 are more: neighbouring programs read halos and narrow tensors again."""
    count_bytes = pytest.importorskip("tools.count_bytes")
    for layer in (
        layer for layer in workload.read(count_bytes.FUSED_LAYERS) if layer.name in count_bytes.BLOCK
    ):
        for problem in map(layer.problem, count_bytes.running_passes(layer)):
            (reads, writes), (loads, stores) = (
                count_bytes.launched_bytes(problem),
                count_bytes.executed_bytes(problem),
            )
            assert stores == pytest.approx(writes, rel=0.01) and 0.99 * reads <= loads
            assert loads + stores <= 1.6 * (reads + writes)


PLAIN = ["fused_forward", "fused_backward"]
WHOLE = ["fused_forward"] * 3 + ["fused_backward", "statistics_backward", "statistics_backward"]


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("build", "last", "kinds"),
    [
        pytest.param(lambda: bottleneck(8), False, WHOLE, marks=[LONG, pytest.mark.oldest], id="moved"),
        pytest.param(lambda: block(16), False, PLAIN, marks=SLOW, id="rows"),
        pytest.param(lambda: block(16, nn.SiLU, 5, 2), True, PLAIN, marks=SLOW, id="channels-last"),
    ],
)
def test_values(build, last, kinds, device, launched):
    model = scrambled(build()).to(device, torch.float64)
    assert_as_float64(model, [images(2, 16, 6, 7, last=last, device=device)], options={"compile_threads": 1})
    assert launched.kinds == [*kinds * 2, "fused_forward"]


@SLOW
@pytest.mark.parametrize("excite", [False, True])
def test_1x1_layers_go_back_to_torch_if_inductor_leaves_the_graph_nchw(excite, launched):
    model, x = scrambled(inverted_residual(excite=excite, bias=True)).double(), images(2, 3, 6, 7, last=False)
    options = {"compile_threads": 1, "layout_optimization": False}
    assert_as_float64(model, [x], options=options)
    assert set(launched.kernels) == {"depthwise_slide", "fused_backward"}
    rows = tconv.explain(torch.compile(model.train(), backend="tconv", options=options), x).rows
    assert [row.layer for row in rows if "Inductor has left the graph NCHW" in row.reason] == ["0", "7"]


@SLOW
def test_explain_tells_apart_the_backward_passes_of_equal_layers():
    model = nn.Sequential(inverted_residual(excite=True), inverted_residual())
    compiled = torch.compile(model, backend="tconv", options={"compile_threads": 1})
    rows = tconv.explain(compiled, images(2, 3, 5, 6).float()).rows
    backward = [(row.layer, row.pass_) for row in rows if row.kernel == "fused_backward"]
    assert backward == [("0.3", "fused_backward"), ("1.3", "statistics_backward")]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"mode": "reduce-overhead"}, {"triton.cudagraphs": True, "realize_reads_threshold": 16}),
        ({"options": {"realize-reads-threshold": 5}}, {"realize_reads_threshold": 5}),
    ],
)
def test_inductor_gets_the_users_mode_and_options(given, expected, monkeypatch):
    from torch._inductor import compile_fx

    patches = {}

    def note(module, inputs, config_patches, **_):
        patches.update(config_patches)
        return lambda *tensors: [torch.zeros(())]

    monkeypatch.setattr(compile_fx, "compile_fx", note)
    torch.compile(block(), backend="tconv", **given)(torch.randn(2, 4, 5, 5))
    assert patches.items() >= expected.items()
