import json
from pathlib import Path

import pytest
import torch

import tconv
from tconv import workload
from tconv.cache.key import Key
from tests.kernels.contract import CASES, problems

ROOT = Path(__file__).parents[1]
LAYER = {"name": "a", "input": [2, 8, 9, 9], "weight": [8, 8, 3, 3]}


def read(tmp_path, document, only=None):
    path = tmp_path / "my layers.json"
    path.write_text(document if isinstance(document, str) else json.dumps(document))
    return workload.read(path, only)


def test_defaults(tmp_path):
    (layer,) = read(tmp_path, [LAYER])
    assert (layer.dtype, layer.bias, layer.passes) == (torch.bfloat16, False, workload.PASSES)
    assert [layer.problem(name).kind for name in layer.passes] == ["fprop", "dgrad", "wgrad"]
    assert layer.problem("forward").y.strides == (392, 49, 7, 1)


def test_a_file_of_format_1_reads_whole():
    sliced, transposed = workload.read(ROOT / "tests/data/workload_v1.json")
    forward = sliced.problem("forward")
    assert (forward.x, forward.y.strides) == (((2400, 1, 24), False), (800, 1, 8))
    assert (forward.dtype, forward.bias, sliced.passes) == (torch.float16, True, ("forward", "weight_grad"))
    assert (forward.geometry.padding, forward.geometry.padding_after) == ((6,), (0,))
    assert [transposed.problem(name).kind for name in transposed.passes] == ["dgrad", "fprop", "wgrad"]
    forward = transposed.problem("forward")
    assert (forward.geometry.x_shape, forward.w.strides) == ((2, 6, 10, 13), (27, 9, 3, 1))


@pytest.mark.parametrize(
    ("name", "count"), [("tuning/real_layers.json", 72), ("kernels/reference_layers.json", 18)]
)
def test_the_shipped_workloads_read(name, count):
    assert len(workload.read(ROOT / name)) == count


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_layer_gives_the_keys_that_its_call_looks_up(case, launched):
    tensors = case.tensors("cpu")
    with tconv.options(backend="triton"):
        output = case.run(*tensors)
    torch.autograd.grad(output, tensors, torch.ones_like(output))
    assert [Key.of(plan.problem) for plan in launched] == [Key.of(problem) for problem in problems(case)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_other_encodings(encoding, tmp_path):
    (tmp_path / "w.json").write_text(json.dumps([LAYER], indent=1), encoding, newline="\r\n")
    assert workload.read(tmp_path / "w.json") == read(tmp_path, LAYER)


def test_only_takes_a_glob(tmp_path):
    layers = [LAYER | {"name": name} for name in ("dw3", "dw7", "g[4]")]
    assert [layer.name for layer in read(tmp_path, layers, "dw*")] == ["dw3", "dw7"]
    assert [layer.name for layer in read(tmp_path, layers, "g[4]")] == ["g[4]"]
    with pytest.raises(ValueError, match="no layer's name matches 'x'"):
        read(tmp_path, layers, "x")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"strid": 2}, "the field 'strid' is unknown; did you mean 'stride'?"),
        ({"weight": None}, "weight is missing"),
        ({"input": "2x8"}, "input must be a list of sizes"),
        ({"input": [0, 8, 9, 9]}, "input [0, 8, 9, 9] is empty"),
        ({"input": [8, 9, 9]}, "differ in rank"),
        ({"stride": True}, "stride must hold whole numbers"),
        ({"groups": 3}, "groups=3 does not divide"),
        ({"dtype": "int8"}, "dtype 'int8' is unknown"),
        ({"layout": ["x"]}, "layout ['x'] is unknown"),
        ({"passes": ["backward"]}, "passes 'backward' is unknown"),
        ({"passes": "forward"}, "passes must be a list"),
        ({"bias": "no"}, "bias must be true or false"),
        ({"output_padding": 1}, "output_padding 1 is only for a transposed"),
        ({"input_strides": [1, 2]}, "input_strides [1, 2] must have one stride for each axis"),
        ({"input": [10**30, 8, 9, 9]}, "larger than any memory"),
        ({"padding": 10**30}, "larger than any memory"),
    ],
)
def test_a_bad_layer_is_named_with_its_file_and_field(changes, message, tmp_path):
    with pytest.raises(ValueError, match=r"my layers.json: layer 2 \('a'\): ") as caught:
        read(tmp_path, [LAYER, LAYER | changes])
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ("[{]", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ("[]", "one layer or more"),
        ("[3]", "layer 1: a layer must be an object"),
        ('[{"stride": 1, "stride": 2}]', "'stride' is given twice"),
        ('{"version": 2, "layers": []}', "version is 2; this tconv reads 1"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_named(document, message, tmp_path):
    with pytest.raises(ValueError, match=rf"my layers.json: .*{message}"):
        read(tmp_path, document)
