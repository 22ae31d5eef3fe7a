"""`backend="tconv"` against eager torch in float64. Most tests leave Inductor out, and so are quick."""

import contextlib
import logging
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import tconv
from tests.fused.support import assert_as_float64, block, images, scrambled, without_inductor

pytestmark = pytest.mark.usefixtures("triton_backend", "compiler")

FUSED = ["fused_forward", "fused_backward"]
PLAIN = ["fprop", "dgrad", "wgrad"]
TRAIN = ["train"]


@pytest.fixture
def by_inductor():
    return False


@pytest.fixture
def compiler(by_inductor):
    with contextlib.nullcontext() if by_inductor else without_inductor():
        yield


class Custom(nn.Module):
    """A block's modules, called in another way."""

    def __init__(self, run, modules=None):
        super().__init__()
        self.run, self.parts = run, scrambled(modules or block())

    def forward(self, x):
        return self.run(x, *self.parts)


def fusions(launched):
    return [str(plan.problem.fusion) for plan in launched if plan.problem.kind == "fused_forward"]


@pytest.mark.oldest
@pytest.mark.kernel
def test_a_block_trains_and_infers_through_the_fused_kernels(device, launched):
    model = scrambled(block(bias=True)).to(device, torch.float64)
    # On a GPU torch's float64 layer turns channels-last into contiguous, and such a layer is not fused.
    last = device.type == "cpu"
    assert_as_float64(model, [images(3, 4, 6, 7, last=last, device=device) for _ in range(2)])
    assert launched.kinds == [*FUSED, *FUSED, "fused_forward"]
    assert fusions(launched) == [*["norm+relu6+conv+statistics"] * 2, "norm+relu6+conv+norm"]
    assert launched[-1].problem.layer.activation.name == "relu6"


@pytest.mark.slow
@pytest.mark.parametrize("last", [True, False])
@pytest.mark.parametrize(
    ("activation", "taps", "stride"),
    [(nn.ReLU, 3, 2), (nn.SiLU, 5, 1), (nn.Hardswish, 5, 2), (nn.Identity, 3, 1)],
)
def test_other_forms(activation, taps, stride, last, launched):
    model = scrambled(block(4, activation, taps, stride)).double()
    assert_as_float64(model, [images(2, 4, 7, 8, last=last)], ("train", "infer"))
    assert launched.kinds == [*FUSED, "fused_forward"]


@pytest.mark.long
def test_a_bias_of_300_deviations_in_float32(launched):
    model, x = scrambled(block(activation=nn.SiLU, bias=True)), images(4, 4, 12, 12, dtype=torch.float32)
    model[0].weight.data[0] = 1
    model[2].bias.data = 300 * model[:3](x).detach().std((0, 2, 3))
    assert_as_float64(model, [x], TRAIN, tolerance=2e-3)
    assert launched.kinds == FUSED


def _hooked(x, first, activation, layer, second, _):
    return second(layer(activation(first(x)) * 2))


def _read_twice(x, first, activation, layer, second, _):
    source = activation(first(x))
    sums = layer(source)
    return second(sums) + source + sums


def _changed_in_between(x, first, activation, layer, second, _):
    x = x.clone()
    padded = F.pad(x, (1, 1, 1, 1))
    x.mul_(2)
    return layer(padded).sum() + x


def _padded(x, first, activation, layer, second, _):
    return second(F.conv2d(F.pad(activation(first(x)), (0, 1, 2, 0)), layer.weight, stride=2, groups=4))


def _reflected(x, first, activation, layer, second, _):
    return second(layer(F.pad(activation(first(x)), (1, 1, 1, 1), "reflect")))


def _frozen_filter(x, first, activation, layer, second, _):
    return second(F.conv2d(activation(first(x)), layer.weight.detach(), groups=4))


STATISTICS_ONLY = (["fused_forward", "dgrad", "wgrad"], "conv+statistics")
WAYS = {
    "a second reader": (_read_twice, PLAIN, "has a second reader"),
    "a pad": (_padded, FUSED, "norm+relu6+conv+statistics"),
    "other work between": (_hooked, *STATISTICS_ONLY),
    "another activation": (
        lambda x, a, _, layer, b, __: b(layer(F.gelu(a(x)))),
        STATISTICS_ONLY[0],
        "gelu is none",
    ),
    "a reflection": (_reflected, *STATISTICS_ONLY),
    "a change in between": (_changed_in_between, PLAIN, "not fused"),
    "no second norm": (lambda x, a, act, layer, _, __: act(layer(act(a(x)))), FUSED, "norm+relu6+conv;"),
    "one layer twice": (
        lambda x, a, act, layer, b, _: layer(act(b(layer(act(a(x)))))),
        ["fused_forward", *PLAIN, "fused_backward"],
        "joined the layer",
    ),
    "a frozen filter": (_frozen_filter, ["fused_forward", "dgrad"], "fused as"),
}


@pytest.mark.parametrize(
    "form", [pytest.param(name, marks=[pytest.mark.slow] * (at > 1)) for at, name in enumerate(WAYS)]
)
def test_only_what_matches_is_fused_and_the_log_says_why(form, launched, caplog):
    run, kinds, words = WAYS[form]
    with caplog.at_level(logging.INFO, "tconv"):
        assert_as_float64(Custom(run).double(), [images(2, 4, 6, 7)], TRAIN)
    assert launched.kinds == kinds and words in caplog.text


def _changed_later(x, first, activation, layer, second, _):
    x = x * 2
    x += F.relu6(F.conv2d(F.pad(x, (1, 1, 1, 1)), layer.weight, groups=4)).mul_(3)
    x += second(F.conv2d(F.pad(x, (1, 1, 1, 1)), layer.weight, groups=4))
    y = F.leaky_relu(layer(x))
    torch._dynamo.graph_break()
    return y.mul_(2)


def _shared(x, first, activation, layer, second, _):
    return second(x).sum() + second(layer(x))


@pytest.mark.slow
@pytest.mark.parametrize("run", [_changed_later, _shared])
@pytest.mark.parametrize("by_inductor", [False, True])
def test_what_torch_lets_a_graph_change_in_place_may_still_change(run, launched):
    assert_as_float64(Custom(run).double(), [images(2, 4, 6, 7)], TRAIN, fullgraph=False)
    assert fusions(launched) == ["conv+statistics"]


@pytest.mark.slow
@pytest.mark.parametrize("by_inductor", [True])
def test_a_frozen_norms_statistics_may_change_before_the_backward_pass(launched):
    model, x = scrambled(block()[:3]).double().eval(), images(2, 4, 6, 7)
    (expected,) = torch.autograd.grad(model(x).sum(), model[2].weight)
    y = torch.compile(model, backend="tconv")(x)
    model.train()(3 * x + 5)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), model[2].weight)[0], expected)
    assert launched.kinds == FUSED


@pytest.mark.slow
def test_a_checkpointed_block_is_fused_and_updates_its_statistics_once(launched):
    def run(x, whole):
        return checkpoint(whole, x, use_reentrant=False) if torch.compiler.is_compiling() else whole(x)

    assert_as_float64(Custom(run, nn.ModuleList([block()])).double(), [images(2, 4, 6, 7)], TRAIN)
    assert launched.kinds == ["fused_forward", *FUSED]


@pytest.mark.long
def test_frozen_norms_train_with_the_first_one_fused(launched):
    assert_as_float64(scrambled(block()).double(), [images(2, 4, 6, 7)], ["frozen"])
    assert launched.kinds == FUSED and fusions(launched) == ["norm+relu6+conv"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "norm", [{"affine": False}, {"track_running_stats": False}, {"eps": 0.1, "momentum": 0.9}]
)
def test_other_norms(norm, launched):
    assert_as_float64(scrambled(block(**norm)).double(), [images(2, 4, 6, 7)], ("train", "infer"))
    assert launched.kinds == [*FUSED, "fused_forward"]


@pytest.mark.slow
def test_a_cumulative_average_stays_unfused_and_right(launched):
    """Dynamo cannot trace such a norm, and breaks the graph there."""
    assert_as_float64(
        Custom(lambda x, a, act, layer, b, _: b(layer(act(a(x)))), block(momentum=None)).double(),
        [images(2, 4, 6, 7)],
        TRAIN * 2,
        fullgraph=False,
    )
    assert launched.kinds == PLAIN * 2


@pytest.mark.slow
@pytest.mark.parametrize("change", [tconv.convert, nn.SyncBatchNorm.convert_sync_batchnorm])
def test_converted_layers_and_norms_without_a_group_are_fused(change, launched):
    model = scrambled(block()).double()
    change(model)
    with torch.no_grad():
        torch.compile(model, backend="tconv", fullgraph=True)(images(2, 4, 6, 7))
    assert fusions(launched) == ["norm+relu6+conv+statistics"]


@pytest.mark.parametrize(
    "dynamic", [pytest.param(None, marks=pytest.mark.long), pytest.param(True, marks=pytest.mark.slow)]
)
def test_batch_sizes_that_vary_share_a_graph(dynamic, launched):
    batches = [images(batch, 4, 6, 7) for batch in (2, 3, 5)]
    with torch._dynamo.config.patch(recompile_limit=1 if dynamic else 2):
        assert_as_float64(scrambled(block()).double(), batches, TRAIN * 3, dynamic=dynamic)
    assert launched.kinds == FUSED * 3


@pytest.mark.long
def test_autocast(launched):
    model, x = (
        scrambled(nn.Sequential(nn.Conv2d(3, 4, 1), *block(activation=nn.SiLU))),
        images(4, 3, 9, 9).float(),
    )
    exact = model(x)
    expected = torch.autograd.grad(exact.square().sum(), model[3].weight)[0]
    with torch.autocast("cpu", torch.bfloat16):
        y = torch.compile(model, backend="tconv", fullgraph=True)(x)
    y.float().square().sum().backward()
    assert y.dtype is torch.bfloat16 and launched.kinds == ["fused_forward", *FUSED, "statistics_backward"]
    torch.testing.assert_close(y.float(), exact, rtol=0, atol=0.02 * exact.abs().max().item())
    torch.testing.assert_close(
        model[3].weight.grad, expected, rtol=0, atol=0.05 * expected.abs().max().item()
    )


def test_it_takes_every_layer_with_its_pad_and_its_activation(launched):
    def run(x, grouped, transposed, dense, line):
        x = F.leaky_relu(transposed(grouped(F.pad(x, (1, 0, 0, 2))).relu_()), 0.2)
        return F.silu(line(F.pad(dense(x).flatten(2), (2, 0))))

    layers = [
        nn.Conv2d(4, 4, 3, groups=2),
        nn.ConvTranspose2d(4, 2, 2, 2),
        nn.Conv2d(2, 3, 1),
        nn.Conv1d(3, 3, 3, groups=3),
    ]
    assert_as_float64(Custom(run, nn.ModuleList(layers)).double(), [images(2, 4, 4, 4, last=False)], TRAIN)
    forward = [
        (own.problem.kind, own.problem.geometry.padding, own.problem.activation.name) for own in launched[:3]
    ]
    assert forward == [("fprop", (0, 1), "relu"), ("dgrad", (0, 0), "leaky_relu"), ("fprop", (2,), "silu")]


def test_it_follows_the_options_of_each_call(launched):
    compiled, x = torch.compile(block().eval(), backend="tconv"), images(2, 4, 5, 5).float()
    for backend, kinds in (("auto", []), ("triton", ["fused_forward"]), ("torch", [])):
        launched.clear()
        with tconv.options(backend=backend), torch.no_grad():
            compiled(x)
        assert launched.kinds == kinds


@pytest.mark.slow
def test_transforms_and_empty_batches_are_left_to_torch(launched):
    layer, x = nn.Conv2d(4, 4, 3, groups=4), torch.randn(3, 2, 4, 5, 5)
    torch.testing.assert_close(torch.compile(torch.vmap(layer), backend="tconv")(x), torch.vmap(layer)(x))
    assert torch.compile(block(), backend="tconv")(x[0, :0]).shape == (0, 4, 5, 5)
    assert launched == []


@pytest.mark.long
@pytest.mark.oldest
@pytest.mark.parametrize("first", ["", "import sys, tconv; assert 'triton' not in sys.modules"])
def test_a_new_process_finds_the_backend(first):
    look_up = "import torch; torch.compile(lambda x: x, backend='tconv')"
    assert subprocess.run([sys.executable, "-c", f"{first}\n{look_up}"]).returncode == 0


@pytest.mark.long
@pytest.mark.oldest
def test_a_relu6_block_is_fused_when_its_floats_are_inputs_of_the_graph(launched):
    assert_as_float64(scrambled(block()).double(), [images(3, 4, 5, 6)], TRAIN, dynamic=True)
    assert fusions(launched) == ["norm+relu6+conv+statistics"]


@pytest.mark.parametrize("is_decomposed", [False, pytest.param(True, marks=pytest.mark.long)])
def test_the_module_of_an_exported_program_is_fused(is_decomposed, launched):
    tail = [nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(4, 4, 2, groups=4), nn.ELU(), nn.ConvTranspose2d(4, 2, 2)]
    model, x = scrambled(block().extend(tail)).double().eval(), images(2, 4, 5, 6, last=False)
    program = torch.export.export(model, (x,))
    module = (program.run_decompositions() if is_decomposed else program).module()
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(module, backend="tconv", fullgraph=True)(x), model(x))
    assert launched.kinds == ["fused_forward", "fprop", "dgrad"]
    assert fusions(launched) == ["norm+relu6+conv+norm"]
    assert launched[1].problem.activation.name == "elu"
