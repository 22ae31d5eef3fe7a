"""A compiled layer saves a copy of a tensor that torch would not save, unless only the graph can reach it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tconv
from tconv.compiler import inductor_copies
from tests.dispatch.support import plant_losses
from tests.fused.support import images, scrambled, without_inductor

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


class Block(nn.Module):
    def __init__(self, run, *parts):
        super().__init__()
        self.run, self.parts = run, nn.Sequential(*parts).double()

    def forward(self, x):
        return self.run(self.parts, x)


def line(**arguments):
    return nn.Conv1d(4, 4, 3, groups=4, **arguments)


def plane():
    return nn.Conv2d(4, 4, 3, groups=4)


def frozen_norm():
    return scrambled(nn.BatchNorm2d(4)).eval().requires_grad_(False)


def step(model, call, x):
    """The caller changes every tensor that it can reach."""
    results = call(given := x * 2)
    results = [result.mul_(-2) for result in (results if isinstance(results, tuple) else [results])]
    given.add_(3)
    leaves = [tensor for tensor in (x, *model.parameters()) if tensor.requires_grad]
    return torch.autograd.grad(sum(result.sin().sum() for result in results), leaves), results


def assert_steps_as_eager(model, x, backend="tconv"):
    plain = copy.deepcopy(model)
    if backend != "tconv":
        tconv.convert(model)
    options = {"compile_threads": 1} if backend in ("tconv", "inductor") else None
    compiled = torch.compile(model, backend=backend, fullgraph=True, options=options)
    torch.testing.assert_close(step(model, compiled, x), step(plain, plain, x))


def returning_the_input(parts, x):
    x = x + 1
    return parts(F.pad(x.mT, (2, 0))), x[:, 1:]


LINES = {
    "a view of the input": (lambda parts, x: parts(F.pad(x.mT, (2, 0))), [line], False),
    "an even pad": (lambda parts, x: parts(F.pad(x.mT, (1, 1))), [line], False),
    "a clone of the input": (lambda parts, x: parts(F.pad(x.clone().mT, (2, 0))), [line], False),
    "a piece of the input": (lambda parts, x: parts(F.pad(x.chunk(2, 1)[1].mT, (2, 0))), [line], False),
    "an expanded input": (lambda parts, x: parts(F.pad(x[:1].expand(3, -1, -1).mT, (2, 0))), [line], False),
    "an output": (returning_the_input, [line], False),
    "an activated result": (lambda parts, x: parts((x + 1).mT), [line, nn.ReLU6, nn.Flatten], None),
    "a private tensor": (lambda parts, x: parts(F.pad((x + 1).chunk(2, 1)[1].mT, (2, 0))), [line], True),
}


@pytest.mark.parametrize("case", LINES)
def test_without_inductor_the_copy_stays(case, launched, triton_backend):
    run, parts, _ = LINES[case]
    with without_inductor():
        assert_steps_as_eager(
            Block(run, *[make() for make in parts]), torch.randn(2, 6, 4).double().requires_grad_()
        )
    assert launched.kinds == ["fprop", "backward"]


@pytest.mark.cuda
@pytest.mark.long
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(name, marks=[pytest.mark.oldest] * name.startswith(("a clone", "a private")))
        for name in LINES
    ],
)
def test_inductor_drops_it_only_for_a_private_tensor(case, device, launched, triton_backend, monkeypatch):
    (run, parts, is_private), shared = LINES[case], []
    is_shared = inductor_copies._is_shared

    def noted(node):
        if node.meta["val"].dim() == 3:
            shared.append(is_shared(node))
        return is_shared(node)

    monkeypatch.setattr(inductor_copies, "_is_shared", noted)
    x = torch.randn(2, 6, 4).to(device, torch.float64).requires_grad_()
    with torch._functorch.config.patch(enable_autograd_cache=False):
        assert_steps_as_eager(Block(run, *[make() for make in parts]).to(device), x)
    assert (shared, launched.kinds) == ([] if is_private is None else [not is_private], ["fprop", "backward"])


@pytest.mark.cuda
@pytest.mark.parametrize("pad", [(2, 0), (1, 1)])
def test_also_where_torch_has_won(pad, device, launched, monkeypatch):
    plant_losses(monkeypatch)
    model = Block(lambda parts, x: parts(F.pad(x.mT, pad)), line()).to(device)
    for _ in range(2):
        torch.compiler.reset()
        launched.clear()
        with without_inductor():
            assert_steps_as_eager(model, torch.randn(2, 6, 4).to(device, torch.float64).requires_grad_())
    assert not launched


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_converted_layer_with_uneven_padding(backend, launched, triton_backend):
    model = Block(lambda parts, x: parts(x.mT), nn.Conv1d(4, 4, 2, padding="same", groups=4))
    assert_steps_as_eager(model, torch.randn(2, 6, 4).double().requires_grad_(), backend)
    assert launched.kinds == ["fprop", "backward"]


@pytest.mark.parametrize(
    "parts",
    [
        lambda: [nn.ZeroPad2d(1), plane(), nn.BatchNorm2d(4)],
        lambda: [frozen_norm(), nn.ReLU(), plane()],
    ],
    ids=["a pad", "a norm without gradients"],
)
def test_a_fused_layer(parts, launched, triton_backend):
    with without_inductor():
        assert_steps_as_eager(Block(lambda parts, x: parts(x.mT.mT), *parts()), images(2, 4, 5, 5))
    assert launched.kinds[0] == "fused_forward"


def test_the_bias_of_a_layer_that_keeps_no_sums(launched, triton_backend):
    def run(x, w, biases):
        return tconv.conv1d(x, w, biases[1], padding=1, groups=4, activation="silu")

    x, w, biases = (torch.randn(shape, requires_grad=True) for shape in [(2, 4, 6), (4, 1, 3), (2, 4)])
    expected = torch.autograd.grad(F.silu(F.conv1d(x, w, biases[1], padding=1, groups=4)).sum(), [x, w])
    y = torch.compile(run, backend="aot_eager", fullgraph=True)(x, w, given := biases * 1)
    given.zero_()
    torch.testing.assert_close(torch.autograd.grad(y.sum(), [x, w]), expected)
    assert launched.kinds == ["fprop", "backward"] and launched[1].problem.activation == "silu"


@pytest.mark.parametrize("place", ["first", "second"])
@pytest.mark.parametrize("is_view", [False, True])
def test_work_within_a_chain_sees_the_running_statistics_of_its_moment(
    is_view, place, launched, triton_backend
):
    def run(parts, x):
        first, layer, second = parts
        variance = first.running_var[1:] if is_view else first.running_var
        x = first(x)
        seen = variance.to(torch.float32) if place == "first" else None
        x = layer(x)
        seen = variance.to(torch.float32) if place == "second" else seen
        return second(x), seen

    model, x = Block(run, nn.BatchNorm2d(4), plane(), nn.BatchNorm2d(4)), 3 * images(2, 4, 5, 5)
    with torch.no_grad(), without_inductor():
        expected = copy.deepcopy(model)(x)
        torch.testing.assert_close(torch.compile(model, backend="tconv", fullgraph=True)(x), expected)
    assert launched.kinds == ["fused_forward"]
