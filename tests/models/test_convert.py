import copy
import io
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import tconv
from tests.models.support import SHORT_PASSES, assert_same_step, depthwise, network, step

pytestmark = pytest.mark.usefixtures("triton_backend")


def outcomes(report):
    return {row.layer: row.outcome for row in report.rows}


def test_the_three_kinds_are_taken_and_dense_layers_are_left(launched):
    model = network().double()
    original = copy.deepcopy(model)
    assert str(tconv.convert(model)).splitlines() == [
        "layer  kind        outcome",
        "1      depthwise   converted",
        "3      grouped     converted",
        "4      transposed  converted",
        "Dense, and so left to torch: 0",
        "3 converted, 0 skipped, 1 dense",
    ]
    assert type(model[0]) is nn.Conv2d
    torch.testing.assert_close(model.state_dict(), original.state_dict())
    assert_same_step(model, original, torch.randn(2, 3, 4, 4).double())
    assert len(launched) == 9


def test_converting_twice_changes_nothing_and_revert_undoes_it(launched):
    model = network()
    before = [(type(layer), set(vars(layer))) for layer in model]
    tconv.convert(model)
    assert str(tconv.convert(model)).endswith("0 converted, 3 already converted, 0 skipped, 1 dense")
    assert outcomes(tconv.revert(model)) == dict.fromkeys("134", "reverted")
    assert [(type(layer), set(vars(layer))) for layer in model] == before
    assert str(tconv.revert(model)) == "0 reverted, 0 skipped"
    model(torch.randn(1, 3, 4, 4))
    assert not launched


def test_an_earlier_optimizer_and_earlier_hooks_keep_working(launched):
    def trained(convert):
        torch.manual_seed(0)
        layer, heard = depthwise(), []
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1, momentum=0.9)
        layer.register_forward_pre_hook(lambda module, inputs: inputs[0] + 1)
        layer.register_forward_hook(lambda module, inputs, output: 2 * output)
        layer.register_full_backward_hook(lambda *_: heard.append("module"))
        layer.weight.register_hook(lambda gradient: heard.append("weight"))
        convert(layer)
        for _ in range(2):
            layer(torch.randn(1, 4, 5, requires_grad=True)).sum().backward()
            optimizer.step()
        return layer.state_dict(), sorted(heard)

    (ours, heard), (torchs, _) = trained(tconv.convert), trained(id)
    torch.testing.assert_close(ours, torchs)
    assert heard == ["module", "module", "weight", "weight"]
    assert launched.kinds == 2 * SHORT_PASSES


def test_an_attribute_named_activation_is_not_taken_for_ours(launched):
    layer = depthwise()
    layer.activation, layer.slope = "relu", 3
    original = copy.deepcopy(layer)
    tconv.convert(layer)
    assert_same_step(layer, original, torch.randn(1, 4, 5))
    assert launched.kinds == SHORT_PASSES


def test_a_shared_layer_is_converted_once_and_a_bare_one_too():
    layer = depthwise()
    assert outcomes(tconv.convert(nn.Sequential(layer, nn.Sequential(layer)))) == {"0": "converted"}
    assert outcomes(tconv.revert(layer)) == {"(model)": "reverted"}


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_computes_with_its_own_weights(duplicate, launched):
    layer, x = depthwise(), torch.randn(1, 4, 5)
    tconv.convert(layer)
    second = duplicate(layer)
    nn.init.zeros_(second.weight)
    torch.testing.assert_close(second(x), second.bias[None, :, None].expand(1, 4, 5))
    torch.testing.assert_close(layer(x), F.conv1d(x, layer.weight, layer.bias, padding=1, groups=4))
    assert launched.kinds == ["fprop", "fprop"]


class Centred(nn.Conv1d):
    def forward(self, x):
        return self._conv_forward(x, self.weight - self.weight.mean(), self.bias)


def patched():
    layer = depthwise()
    layer.forward = types.MethodType(lambda self, x: nn.Conv1d.forward(self, x.flip(-1)), layer)
    return layer


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: depthwise(Centred), "Centred is a subclass"),
        (lambda: parametrizations.weight_norm(depthwise(Centred)), "Centred is a subclass"),
        (patched, "its forward has been replaced"),
    ],
)
def test_a_layer_that_computes_something_else_is_skipped_and_enable_reaches_it(build, reason, launched):
    layer, x = build(), torch.randn(1, 4, 5)
    kind, expected = type(layer), step(layer, x)
    report = str(tconv.convert(layer))
    assert reason in report
    assert "tconv.enable()" in report
    assert type(layer) is kind
    tconv.enable()
    torch.testing.assert_close(step(layer, x), expected)
    assert launched.kinds == SHORT_PASSES


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_layer_is_reported():
    report = tconv.convert(torch.jit.script(nn.Sequential(depthwise())))
    assert outcomes(report) == {"0": "skipped"}
    assert "TorchScript" in str(report)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("first", ["norm", "convert"])
@pytest.mark.parametrize("kind", [nn.Conv1d, nn.ConvTranspose1d])
@pytest.mark.parametrize(
    ("norm", "remove"),
    [
        (nn.utils.weight_norm, nn.utils.remove_weight_norm),
        (parametrizations.weight_norm, lambda layer: parametrize.remove_parametrizations(layer, "weight")),
    ],
)
def test_weight_norm_works_in_either_order_and_can_be_removed(norm, remove, kind, first, launched):
    layer, x = depthwise(kind), torch.randn(1, 4, 5)
    original = norm(copy.deepcopy(layer))
    for change in (norm, tconv.convert) if first == "norm" else (tconv.convert, norm):
        change(layer)
    layer.load_state_dict(original.state_dict())
    assert_same_step(layer, original, x)
    assert len(launched) == (2 if kind is nn.Conv1d else 3)
    tconv.revert(layer)
    assert_same_step(layer, original, x)
    assert len(launched) == (2 if kind is nn.Conv1d else 3)
    tconv.convert(layer)
    remove(layer)
    assert type(layer) is getattr(tconv.nn, kind.__name__)


def test_copies_of_a_parametrized_layer_are_converted_apart(launched):
    layer, x = parametrizations.weight_norm(depthwise()), torch.randn(1, 4, 5)
    before = copy.deepcopy(layer)
    tconv.convert(layer)
    after = copy.deepcopy(layer)
    tconv.revert(layer)
    expected = before(x)
    assert not launched
    torch.testing.assert_close(after(x), expected)
    assert launched.kinds == ["fprop"]


@pytest.mark.parametrize("name", ["Conv1d", "ConvTranspose1d"])
def test_a_lazy_layer_becomes_ours_as_it_learns_its_size(name, launched):
    layer, x = getattr(nn, f"Lazy{name}")(4, 3, groups=2), torch.randn(1, 4, 5)
    undone = getattr(nn, f"Lazy{name}")(4, 3, groups=2)
    assert outcomes(tconv.convert(nn.ModuleList([layer, undone]))) == dict.fromkeys("01", "converted")
    assert outcomes(tconv.convert(layer)) == {"(model)": "already converted"}
    tconv.revert(undone)
    undone(x)
    assert type(undone) is getattr(nn, name)
    first = layer(x)
    launched.clear()
    torch.testing.assert_close(layer(x), first)
    assert (type(layer), len(launched)) == (getattr(tconv.nn, name), 1)


def test_revert_keeps_a_layer_whose_result_would_change():
    class Own(tconv.nn.Conv1d):
        pass

    model = nn.Sequential(depthwise(tconv.nn.Conv1d, activation="relu"), depthwise(Own))
    report = tconv.revert(model)
    assert outcomes(report) == dict.fromkeys("01", "skipped")
    assert [row.reason for row in report.rows] == [
        "torch's layer has no activation='relu'",
        "Own is a subclass",
    ]


@pytest.mark.parametrize("tool", [tconv.convert, tconv.revert, lambda model: tconv.explain(model, None)])
def test_anything_but_a_module_is_refused(tool):
    with pytest.raises(TypeError, match=r"must be a torch.nn.Module, not OrderedDict"):
        tool(depthwise().state_dict())


def test_a_filter_picks_layers_and_the_report_names_those_unlikely_to_gain():
    model = nn.Sequential(
        depthwise(), nn.Conv1d(64, 64, 3, groups=2), nn.ConvTranspose1d(32, 32, 2), depthwise()
    )
    with pytest.raises(ZeroDivisionError):
        tconv.convert(model, filter=lambda name, layer: 1 / (3 - int(name)))
    report = tconv.convert(model, filter=lambda name, layer: name != "3")
    assert [row.outcome for row in report.rows] == ["converted"] * 3 + ["skipped"]
    assert (type(model[0]), type(model[3])) == (tconv.nn.Conv1d, nn.Conv1d)
    assert "Unlikely to gain, with over 16 channels in a group: 1, 2\n" in str(report)


def test_reasons_go_below_a_table_that_would_not_fit(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    report = str(tconv.convert(nn.Sequential(depthwise(type("Padded", (nn.Conv1d,), {})))))
    assert max(map(len, report.splitlines())) <= 80 and "0: Padded is a subclass" in report
