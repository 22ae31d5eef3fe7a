import json
from pathlib import Path

import pytest
import torch

import tconv
from tconv.ops.conv.key import ConvKey
from tconv.ops.conv.layer import PASSES
from tconv.workloads import workload
from tests.kernels.contract import CASES, problems, the_pair_serves

ROOT = Path(__file__).parents[2]
LAYER = {"name": "a", "input": [2, 8, 9, 9], "weight": [8, 8, 3, 3]}


def read(tmp_path, document, only=None):
    path = tmp_path / "my layers.json"
    path.write_text(document if isinstance(document, str) else json.dumps(document))
    return workload.read(path, only)


def test_defaults(tmp_path):
    (layer,) = read(tmp_path, [LAYER])
    assert (layer.dtype, layer.bias, layer.passes) == (torch.bfloat16, False, PASSES)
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
@pytest.mark.long
def test_a_layer_gives_the_keys_that_its_call_looks_up(case, launched):
    tensors = case.tensors("cpu")
    with tconv.options(backend="triton"):
        output = case.run(*tensors)
    with the_pair_serves():
        torch.autograd.grad(output, tensors, torch.ones_like(output))
    assert [ConvKey.of(plan.problem) for plan in launched] == [
        ConvKey.of(problem) for problem in problems(case)
    ]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_other_encodings(encoding, tmp_path):
    layer = LAYER | {"name": "Zoë's 層"}
    (tmp_path / "w.json").write_text(
        json.dumps([layer], indent=1, ensure_ascii=False), encoding, newline="\r\n"
    )
    assert workload.read(tmp_path / "w.json") == read(tmp_path, [layer])


@pytest.mark.parametrize("document", [LAYER, LAYER | {"version": 1}, {"layers": LAYER}])
def test_one_layer_needs_no_list(document, tmp_path):
    assert read(tmp_path, document) == read(tmp_path, [LAYER])


@pytest.mark.parametrize(
    ("field", "clean", "others"),
    [
        ("dtype", "bfloat16", ["bf16", "BF16", "torch.bfloat16", " bfloat16 "]),
        ("dtype", "float16", ["fp16", "half", "torch.half"]),
        ("dtype", "float32", ["fp32", "torch.float"]),
        ("layout", "channels_last", ["NHWC", "nhwc", "torch.channels_last", "channels-last"]),
        ("layout", "contiguous", ["NCHW", "torch.contiguous_format"]),
        ("weight_layout", "channels_last", ["NHWC"]),
        ("op", "conv_transpose", ["ConvTranspose2d", "conv_transpose2d"]),
        ("padding", "same", ["SAME"]),
        ("passes", ["input_grad"], ["input_grad", ["Input_Grad"]]),
        ("stride", 2, [2.0, [2.0, 2]]),
    ],
)
def test_other_spellings(field, clean, others, tmp_path):
    layers = read(tmp_path, [LAYER | {field: value} for value in (clean, *others)])
    assert layers == [workload.parse_layer(LAYER | {field: clean})] * len(layers)


def test_a_huge_value_gives_a_short_message(tmp_path):
    for changes in ({"x" * 10**6: 1}, {"name": "x" * 10**6, "dtype": "y" * 10**6}, {"input": [1] * 10**5}):
        with pytest.raises(ValueError) as caught:
            read(tmp_path, LAYER | changes)
        assert len(str(caught.value)) < len(str(tmp_path)) + 600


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
        ({"passes": ["sideways"]}, "passes 'sideways' is unknown"),
        ({"dtype": "bflaot16"}, "did you mean 'bfloat16'?"),
        ({"Stride": 2}, "did you mean 'stride'?"),
        ({"op": "conv3d"}, "op 'conv3d' is unknown"),
        ({"stride": 1.5}, "stride must hold whole numbers"),
        ({"passes": 3}, "passes must be a list"),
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
        ("[" * 100_000, "nested deeper than the limit of 16"),
        ("[" * 17 + "]" * 17, "nested deeper than the limit of 16"),
        (" " * (8 * 2**20 + 1), "larger than the limit of 8 MiB"),
        (json.dumps([0] * 10_001), "10001 layers, more than the limit of 10000"),
        ("", "it is empty"),
        ("[\n// mine\n]", "line 2 column 1, '// mine': JSON has no comments"),
        ('[{"stride": 1,}]', "comma before"),
        ("```json", "line 1 column 1, '```json'"),
        ('{"layer": []}', "did you mean 'layers'"),
        ("[]", "one layer or more"),
        ("[3]", "layer 1: a layer must be an object"),
        ('[{"stride": 1, "stride": 2}]', "'stride' is given twice"),
        ('{"version": 2, "layers": []}', "version is 2; this tconv reads 1"),
    ],
    ids=range(14),
)
def test_a_bad_file_is_named(document, message, tmp_path):
    with pytest.raises(ValueError, match=rf"my layers.json: .*{message}"):
        read(tmp_path, document)


@pytest.mark.parametrize(
    ("fields", "epilogues"),
    [
        ({"activation": "ReLU"}, ["relu", "none", "none"]),
        ({"activation": "swish", "bias": True}, ["bias+silu", "none", "bias"]),
        ({"activation": "prelu", "bias": True}, ["bias+prelu", "none", "none"]),
        ({"activation": "LeakyReLU", "slope": 0.2}, ["leaky_relu", "none", "none"]),
        ({"activation": "linear"}, ["none", "none", "none"]),
    ],
)
def test_an_activation_belongs_to_the_forward_pass(fields, epilogues):
    layer = workload.parse_layer({"input": [1, 2, 5], "weight": [2, 2, 3], **fields})
    assert [ConvKey.of(layer.problem(name)).identity.epilogue for name in PASSES] == epilogues


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"activation": "gleu"}, "did you mean"),
        ({"activation": "softmax"}, "choose from linear, relu"),
        ({"activation": "leaky_relu", "slope": "0.2"}, "finite number"),
        ({"activation": "leaky_relu", "slope": 10**400}, "finite number"),
        ({"activation": "prelu", "slope": 0.2}, "only for"),
        ({"slope": 0.2}, "only for"),
    ],
)
def test_a_bad_activation_is_named(fields, message):
    with pytest.raises(ValueError, match=message):
        workload.parse_layer({"input": [1, 2, 5], "weight": [2, 2, 3], **fields})
