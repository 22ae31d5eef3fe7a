"""`tconv bench` without a GPU, its contenders, and its files."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tconv as library
from tconv.bench import files, roofline, tables
from tconv.bench.cases import FORWARD_BACKWARD
from tconv.bench.results import Figures
from tconv.hardware import gpu
from tconv.ops.conv.layer import PASSES
from tconv.ops.conv.layout import is_channels_last
from tconv.runtime.decision import Decision
from tconv.workloads import workload
from tconv.workloads.workload import parse_layer
from tests.commands import rows, tconv
from tests.kernels.contract import selecting

ROOT, CPU = Path(__file__).parents[2], torch.device("cpu")
SAVED = ROOT / "tests" / "data" / "bench_v1.json"
LAYER = {"input": [2, 4, 6, 7], "weight": [4, 1, 3, 3], "groups": 4, "bias": True, "dtype": "float32"}
LINE = LAYER | {"input": [2, 4, 9], "weight": [4, 1, 3]}
UP = LAYER | {"op": "conv_transpose", "weight": [4, 3, 3, 3], "groups": 2, "stride": 2}
FORMS = [
    LAYER,
    LAYER | {"layout": "channels_last", "stride": 2, "padding": [[2, 0], [0, 1]], "activation": "prelu"},
    LAYER | {"input_strides": [500, 100, 14, 2], "offset": 1, "padding": "same", "activation": "silu"},
    LAYER | {"weight_layout": "channels_last", "output_layout": "contiguous", "dilation": 2},
    LAYER | {"input": [1, 4, 3, 4, 5], "weight": [4, 1, 2, 2, 2], "layout": "channels_last"},
    LINE | {"padding": "causal", "activation": "leaky_relu", "slope": 0.3},
    LINE | {"layout": "channels_last"},
    LINE | {"layout": "channels_last", "output_layout": "channels_last"},
    UP | {"padding": 1, "output_padding": 1, "layout": "channels_last"},
    UP | {"padding": [[0, 2], [1, 0]], "output_padding": [1, 0]},
    UP | {"input": [2, 4, 9], "weight": [4, 3, 2], "stride": 4, "padding": "same"},
]


@pytest.fixture
def layers(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "current", lambda: None)
    monkeypatch.setattr(roofline, "_SIZES", {False: (2**12, 16)})
    (tmp_path / "layers.json").write_text(json.dumps([LAYER]))
    return tmp_path / "layers.json"


class Convolutions(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operands = []

    def __torch_dispatch__(self, function, types, arguments=(), named=None):
        if function is torch.ops.aten.convolution.default:
            self.operands.append(arguments[:2])
        return function(*arguments, **(named or {}))


@pytest.mark.parametrize("record", FORMS)
def test_the_public_call_looks_up_the_layers_own_problems(record, monkeypatch):
    layer, asked = parse_layer(record), []

    def decide(problem, info):
        asked.append(problem._replace(spec=None))
        return Decision(None, "not under test")

    with selecting(decide), library.options(backend="triton", objective="device"):
        layer.contenders(["forward"], CPU, library).tconv()()
    assert asked == [layer.problem("forward")._replace(spec=None)]


@pytest.mark.parametrize("record", FORMS)
def test_the_other_layout_is_the_other_one_and_pays_for_the_way_back(record):
    layer = parse_layer(record)
    contenders = layer.contenders(PASSES, CPU, library)
    expected = contenders.torch()()
    with Convolutions() as seen:
        results = contenders.others["torch_other_layout"]()()
    torch.testing.assert_close(results, expected)
    assert len(results) == 4 + (record.get("activation") == "prelu")
    assert results[-1].stride() == expected[-1].stride()
    shape = layer.input_shape
    assert is_channels_last(shape, results[0].stride()) == is_channels_last(shape, layer.input.strides)
    ((input, weight),) = seen.operands
    torch_ran_last = len(shape) > 3 and "channels_last" in record.values()
    assert [operand.stride(1) == 1 for operand in (input, weight)] == [not torch_ran_last] * 2


def test_a_gradient_alone_runs_no_forward_pass_and_no_other_gradient():
    layer = parse_layer(LAYER)
    for pass_name, shapes in (("input_grad", [(2, 4, 6, 7)]), ("weight_grad", [(4, 1, 3, 3), (4,)])):
        contender = layer.contenders([pass_name], CPU, library).torch()
        with Convolutions() as seen:
            assert [result.shape for result in contender() + contender()] == shapes * 2
        assert seen.operands == []


def test_the_figures_are_quartiles_and_eager_takes_each_rounds_slower_side():
    laps = [gpu.Timing(*lap) for lap in [(10, 50), (20, 1), (30, 1), (40, 60), (9000, 1)]]
    figures = Figures.of(laps, None)
    assert (figures.device_us, figures.eager_us, figures.host_us) == ((20, 30, 40), (30, 50, 60), 1)
    assert figures.device_us.spread == pytest.approx(1 / 3)


@pytest.mark.parametrize(
    ("record", "name"), [(LAYER, "float32"), (LAYER | {"dtype": "float16"}, "float32"), (UP, "tf32")]
)
def test_a_depthwise_layer_is_held_to_the_float32_rate(record, name):
    torch.backends.cudnn.conv.fp32_precision = "tf32"
    problem = parse_layer(record).problem("forward")
    assert [roofline.arithmetic(problem, device) for device in (torch.device("cuda"), CPU)] == [
        name,
        "float32",
    ]


def test_without_a_gpu_it_points_to_inspect(layers):
    result = tconv("bench", status=1)
    assert "cannot time Triton kernels" in result.stderr
    assert "`tconv inspect`" in result.stderr


def test_on_the_cpu_it_times_the_fallback_and_says_so(layers, launched):
    found = rows("bench", layers, "--device", "cpu")
    assert [row["pass"] for row in found] == [*PASSES, FORWARD_BACKWARD]
    for row in found:
        assert (row["kind"], row["entrant"], row["family"], row["failures"]) == ("cpu", "fallback", None, {})
        assert row["speedup"] == row["torch_us"] / row["tconv_us"]
    assert not launched
    table = tconv("bench", layers, "--device", "cpu").stdout
    assert table.startswith("CPU timing of the fallback")
    assert "No Triton kernel ran" in table


def test_it_needs_neither_triton_nor_matplotlib(layers, tmp_path):
    layers.write_text(json.dumps([LAYER | {"passes": "forward"}]))
    script = (
        "import sys; sys.modules.update(triton=None, matplotlib=None, optuna=None); "
        "from tconv.bench import roofline; roofline._SIZES[False] = (4096, 16); "
        "from tconv.cli import app; app()"
    )
    command = [sys.executable, "-c", script, "bench", layers, "--device", "cpu", "--out", tmp_path / "out"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    assert "pip install matplotlib" in done.stderr
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["bench.json", "bench.md"]


@pytest.mark.slow
def test_torch_compile_joins_on_request(layers):
    layers.write_text(json.dumps([LAYER | {"activation": "silu", "passes": ["forward", "weight_grad"]}]))
    found = rows("bench", layers, "--device", "cpu", "--compile")
    assert [row["contenders"]["torch_compile"]["rounds"] > 0 for row in found] == [True] * 3


def test_a_rival_that_fails_is_named_and_the_others_are_timed(layers, monkeypatch):
    def no_compiler(*arguments, **named):
        raise RuntimeError("no working C++ compiler")

    monkeypatch.setattr(torch, "compile", no_compiler)
    for row in rows("bench", layers, "--device", "cpu", "--compile", status=1):
        assert (row["failures"], len(row["contenders"])) == ({"torch_compile": "no working C++ compiler"}, 3)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--device", "tpu"], "--device must be cuda, cuda:N or cpu"),
        (["--budget", "soon"], "--budget must be a time"),
        (["--only", "none"], "no layer's name matches"),
        (["--device", "cpu", "--out", __file__], "cannot write to the folder"),
        (["--render", "missing.json"], "missing.json: it is not a plain file"),
        (["--render", workload.BUILT_IN], "it is not the bench.json"),
        (["--render", SAVED, "--compile"], "--render times nothing"),
    ],
)
def test_bad_input_gets_one_line(arguments, cause, layers):
    (line,) = tconv("bench", *arguments, status=2).stderr.splitlines()
    assert cause in line


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 1', '"version": 2', "its format version is 2; this tconv reads 1"),
        ('"median": ', '"median": -', "rows[0].contenders.torch.device_us.median is missing, or cannot be -"),
        ('"pass": "forward"', '"pass": null', "rows[0].pass is missing"),
        ("\n]}", "", "it is not whole JSON"),
    ],
)
def test_a_damaged_run_is_refused_with_its_field(old, new, cause, tmp_path):
    (tmp_path / "run.json").write_text(SAVED.read_text().replace(old, new, 1))
    assert cause in tconv("bench", "--render", tmp_path / "run.json", status=2).stderr


def test_a_run_whose_whole_numbers_all_have_a_point_reads_the_same(tmp_path):
    (path := tmp_path / "run.json").write_text(json.dumps(json.loads(SAVED.read_text(), parse_int=float)))
    assert files.read(path) == files.read(SAVED)


def test_the_saved_run_reads_back_whole_and_a_noisy_one_says_so(tmp_path):
    results = files.read(SAVED)
    with files.saving(results._replace(rows=[]), tmp_path / "again.json") as save:
        for row in results.rows:
            save(row)
    assert (tmp_path / "again.json").read_text() == SAVED.read_text()
    for times, is_noisy in (([9, 10, 11], False), ([5, 10, 15], True)):
        figures = Figures.of([gpu.Timing(time, 1) for time in times], None)
        row = results.rows[0]._replace(contenders={"torch": figures})
        assert ("Noisy: in 1 of 1 rows" in str(tables.caveats(results._replace(rows=[row])))) == is_noisy
