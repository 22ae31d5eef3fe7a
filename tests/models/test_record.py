import concurrent.futures
import json
import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from torch import nn
from torch.utils.checkpoint import checkpoint

import tconv
from tconv.models.interception import observing
from tconv.ops.conv.key import ConvKey
from tconv.ops.conv.problem import ConvProblem
from tconv.workloads import workload
from tests import strategies
from tests.kernels.contract import the_pair_serves
from tests.models.support import depthwise, network, step

ALL = ["forward", "input_grad", "weight_grad"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "layers.json"


def written(path, *fields):
    layers = json.loads(path.read_text())["layers"]
    return [tuple(layer.get(field) for field in fields) for layer in layers] if fields else layers


def problems_in(path):
    return {layer.problem(name) for layer in workload.read(path) for name in layer.passes}


@pytest.mark.parametrize("reach", [id, tconv.convert, lambda model: tconv.enable()])
def test_a_step_is_written_alike_however_it_reaches_tconv(reach, path):
    model = network().to(memory_format=torch.channels_last)
    reach(model)
    with tconv.record(path), torch.autocast("cpu"):
        for _ in range(2):
            model(torch.randn(2, 3, 6, 6)).sum().backward()
    assert written(path, "name", "op") == [
        ("depthwise_c4_k3x3_s1_i6", "conv"),
        ("grouped_c4_k3x3_s2_i6", "conv"),
        ("transposed_c4_k2x2_s2_i3", "conv_transpose"),
    ]
    assert written(path)[1] == {
        "name": "grouped_c4_k3x3_s2_i6",
        "modules": ["3"],
        "op": "conv",
        "input": [2, 4, 6, 6],
        "weight": [4, 2, 3, 3],
        "bias": False,
        "stride": [2, 2],
        "padding": [1, 1],
        "dilation": [1, 1],
        "groups": 2,
        "dtype": "bfloat16",
        "layout": "channels_last",
        "weight_layout": "channels_last",
        "output_layout": "channels_last",
        "passes": ALL,
    }


def test_recording_changes_neither_an_unconverted_step_nor_what_follows(path, triton_backend, launched):
    model, x = network(), torch.randn(2, 3, 4, 4)
    with tconv.record(path):
        recorded = step(model, x)
    torch.testing.assert_close(recorded, step(model, x), rtol=0, atol=0)
    assert not launched
    assert not torch._C._dispatch_has_kernel_for_dispatch_key("aten::conv2d", "AutogradCPU")


def test_enable_outlasts_a_block_and_disable_does_not_end_one(path, triton_backend, launched):
    layer = depthwise()
    with tconv.record(path):
        tconv.disable()
        layer(torch.randn(1, 4, 5))
        tconv.enable()
    layer(torch.randn(1, 4, 6))
    assert (written(path, "input"), launched.kinds) == ([([1, 4, 5],)], ["fprop"])


@pytest.mark.parametrize(
    ("mode", "input_grad", "weight_grad", "passes"),
    [
        (torch.enable_grad, False, True, ["forward", "weight_grad"]),
        (torch.enable_grad, True, False, ["forward", "input_grad"]),
        (torch.no_grad, True, True, ["forward"]),
        (torch.inference_mode, False, True, ["forward"]),
    ],
)
def test_only_the_gradients_needed_are_listed(mode, input_grad, weight_grad, passes, path):
    layer = depthwise().requires_grad_(weight_grad)
    with tconv.record(path), mode():
        layer(torch.randn(1, 4, 5, requires_grad=input_grad))
    assert written(path, "passes") == [(passes,)]


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def backward(y):
    y.backward(torch.randn_like(y))


def penalty():
    x = leaf(1, 4, 5)
    y = depthwise()(x).tanh()
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    slope.square().sum().backward()


STEPS = {
    "token-major slice": lambda: backward(depthwise()(leaf(2, 5, 9)[..., 1:5].mT)),
    "unbatched": lambda: backward(depthwise()(leaf(4, 5))),
    "frozen bias": lambda: backward(F.conv1d(leaf(1, 4, 5), leaf(4, 1, 3), torch.randn(4), groups=4)),
    "checkpoint": lambda: backward(checkpoint(depthwise(), leaf(1, 4, 5), use_reentrant=True)),
    "activation": lambda: backward(
        depthwise(tconv.nn.Conv1d, activation="leaky_relu", slope=0.3)(leaf(1, 4, 5))
    ),
    "keep_layout": lambda: backward(
        tconv.conv1d(leaf(2, 5, 4).mT, leaf(4, 1, 3), padding="causal", groups=4, keep_layout=True)
    ),
    "input gradient": lambda: backward(tconv.grad.conv1d_input((1, 2, 6), leaf(2, 2, 3), leaf(1, 2, 2), 2)),
    "weight gradient": lambda: backward(tconv.grad.conv1d_weight(leaf(1, 2, 6), (2, 2, 3), leaf(1, 2, 4))),
    "penalty": penalty,
    "summed": lambda: depthwise()(leaf(2, 4, 5)).sum().backward(),
    "token-major gradient": lambda: backward(depthwise()(leaf(2, 4, 5)).mT.contiguous()),
    "sliced gradient": lambda: backward(torch.cat([leaf(2, 1, 5), depthwise()(leaf(2, 4, 5))], 1)),
    "two gradients": lambda: [
        finish(depthwise()(leaf(2, 4, 5))) for finish in (backward, lambda y: y.sum().backward())
    ],
    "expanded weight": lambda: backward(F.conv1d(leaf(1, 4, 5), leaf(1, 1, 3).expand(4, 1, 3), groups=4)),
    "unaligned weight": lambda: backward(F.conv1d(leaf(1, 4, 5), leaf(5, 1, 3)[1:], groups=4)),
}


def without_specs(problems):
    """No kernel depends on the call that a pass belongs to."""
    return {
        problem._replace(spec=None) if isinstance(problem, ConvProblem) else problem for problem in problems
    }


@pytest.mark.parametrize("case", STEPS)
def test_the_file_holds_exactly_what_the_step_looks_up(case, path, launched):
    with tconv.record(path):
        STEPS[case]()
    assert not launched
    tconv.enable()
    with tconv.options(backend="triton"):
        with the_pair_serves():
            STEPS[case]()
        STEPS[case]()
    assert without_specs(problems_in(path)) == without_specs(plan.problem for plan in launched)


def test_nested_blocks_and_threads_are_all_seen(path, tmp_path):
    layer, inner = depthwise(), tmp_path / "inner.json"
    with tconv.record(path), concurrent.futures.ThreadPoolExecutor(1) as pool:
        with tconv.record(inner):
            pool.submit(layer, torch.randn(1, 4, 5)).result()
        layer(torch.randn(2, 4, 5))
    assert written(inner, "input") == [([1, 4, 5],)]
    assert written(path, "name") == [("depthwise_c4_k3_s1_i5",), ("depthwise_c4_k3_s1_i5_2",)]


@pytest.mark.parametrize("reach", [id, tconv.convert])
def test_a_compiled_model_is_seen_with_its_gradients(reach, path):
    model = nn.Sequential(depthwise(), nn.Tanh(), nn.Conv1d(4, 4, 2, groups=2))
    reach(model)
    for finish in (id, backward):
        with tconv.record(path):
            finish(torch.compile(model, backend="aot_eager")(leaf(1, 4, 5)))
        assert written(path, "modules", "passes") == [(["0"], [*ALL, "backward"]), (["2"], ALL)]


def test_layers_keep_the_order_of_their_calls_however_their_gradients_lie(path):
    first, second = depthwise(), nn.Conv1d(4, 4, 2, groups=2)
    with tconv.record(path):
        backward(second(first(leaf(2, 4, 5)).sum().expand(2, 4, 5)))
    assert written(path, "groups", "gradient_strides") == [(4, [0, 0, 0]), (2, None)]


def test_a_step_with_a_backward_pass_has_only_the_gradients_that_ran(path):
    used, unused = depthwise(), nn.Conv1d(4, 4, 2, groups=2)
    with tconv.record(path):
        unused(leaf(1, 4, 5))
        backward(used(torch.randn(1, 4, 5)))
    assert written(path, "passes") == [(["forward"],), (["forward", "weight_grad"],)]


def test_an_exception_loses_neither_the_layers_so_far_nor_an_earlier_file(path):
    for length, name in ((5, "layers.json"), (6, "layers.partial.json"), (7, "layers.partial1.json")):
        with pytest.warns(match=name), pytest.raises(KeyboardInterrupt), tconv.record(path):
            depthwise()(torch.randn(1, 4, length))
            raise KeyboardInterrupt
        assert written(path.with_name(name), "input") == [([1, 4, length],)]
    assert written(path, "input") == [([1, 4, 5],)]
    assert not tconv.runtime.observers.observers


def test_the_blocks_exception_is_not_hidden_where_warnings_are_errors(path):
    with warnings.catch_warnings(), pytest.raises(ZeroDivisionError), tconv.record(path):
        warnings.simplefilter("error")
        depthwise()(torch.randn(1, 4, 5))
        raise ZeroDivisionError


def test_a_block_with_nothing_to_tune_warns_and_leaves_the_file(path):
    path.write_text("earlier")
    layer = depthwise(tconv.nn.Conv1d)
    with pytest.warns(match="wrote nothing"), tconv.record(path):
        nn.Conv1d(4, 4, 3)(torch.randn(1, 4, 5))
        layer(torch.randn(0, 4, 5))
        torch.vmap(layer)(torch.randn(2, 4, 5))
        layer.to("meta")(torch.randn(1, 4, 5, device="meta"))  # Its layouts need not be the real ones.
    assert path.read_text() == "earlier"


@pytest.mark.parametrize(
    ("name", "cause"), [("missing/layers.json", "No such file"), (".", "folder"), (None, "needs the path")]
)
def test_a_bad_path_is_refused_before_the_step(name, cause, tmp_path):
    with pytest.raises(ValueError, match=cause), tconv.record(name and tmp_path / name):
        pytest.fail("the step ran")


def test_a_relative_path_is_taken_as_the_block_starts(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    (other := path.with_name("other")).mkdir()
    with tconv.record(path.name):
        monkeypatch.chdir(other)
        depthwise()(torch.randn(1, 4, 5))
    assert len(written(path)) == 1


def test_more_lengths_than_a_workload_holds_are_reduced_to_their_buckets(path, monkeypatch):
    monkeypatch.setattr(workload, "MOST_LAYERS", 5)
    with tconv.record(path):
        for length in range(5, 17):
            depthwise()(torch.randn(1, 4, length))
    assert written(path, "input") == [([1, 4, 8],), ([1, 4, 16],)]


@settings(max_examples=150)
@given(strategies.cases())
def test_any_call_reads_back_with_its_own_geometry_and_keys(tmp_path_factory, case):
    path, calls = tmp_path_factory.getbasetemp() / "any.json", []
    with tconv.record(path), observing(lambda *call: calls.append(call)):
        case.run(*case.tensors("cpu"))
    (seen,), (read,) = calls[0][0].layers, workload.read(path)
    assert (read.spec.geometry, read.input) == (seen.spec.geometry, seen.input)
    assert [ConvKey.of(read.problem(name)) for name in ALL] == [
        ConvKey.of(seen.problem(name)) for name in ALL
    ]


@pytest.mark.parametrize("field", ["weight_strides", "gradient_strides"])
@pytest.mark.parametrize(("strides", "cause"), [([1], "one stride for each axis"), ([2**60] * 3, "memory")])
def test_bad_strides_are_refused_by_name(field, strides, cause):
    with pytest.raises(ValueError, match=f"{field.split('_')[0]}.*{cause}"):
        workload.parse_layer({"input": [2, 4, 5], "weight": [4, 1, 3], "groups": 4, field: strides})


@pytest.mark.parametrize("allowed", [False, True])
def test_the_tf32_setting_is_recorded(allowed, tmp_path):
    torch.backends.cudnn.allow_tf32 = allowed
    with tconv.record(tmp_path / "layers.json"):
        tconv.conv1d(torch.ones(1, 2, 5), torch.ones(2, 1, 3), groups=2)
    torch.backends.cudnn.allow_tf32 = not allowed
    (layer,) = workload.read(tmp_path / "layers.json")
    assert layer.problem("forward").tf32 == allowed


def test_module_paths_are_kept_and_pick_layers(path):
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = torch.nn.Conv1d(4, 4, 3, padding=1, groups=4)

        def forward(self, x):
            return torch.utils.checkpoint.checkpoint(self.conv, x, use_reentrant=False)

    model = torch.nn.Sequential(Block(), Block(), torch.nn.Conv1d(4, 4, 2, groups=2))
    with tconv.record(path):
        model(torch.ones(1, 4, 5, requires_grad=True)).square().sum().backward()
    shared, last = workload.read(path)
    assert (shared.modules, shared.label, last.label) == (("0.conv", "1.conv"), "0.conv +1", "2")
    for glob in ("1.conv", "1", "*.conv", "depthwise*"):
        assert workload.read(path, glob) == [shared]
    with pytest.raises(ValueError, match=r"matches 'head'; the names are 0\.conv, 2$"):
        workload.read_all([path], ["2", "head"])


def test_paths_tell_apart_parts_that_are_called_one_by_one(tmp_path):
    first, second = (nn.Sequential(nn.Conv1d(4, 4, size, groups=4)) for size in (2, 3))
    with tconv.record(path := tmp_path / "layers.json"):
        second(torch.compile(first)(torch.randn(1, 4, 9)))
    assert [layer["modules"] for layer in json.loads(path.read_text())["layers"]] == [["0"], ["(model 2).0"]]
