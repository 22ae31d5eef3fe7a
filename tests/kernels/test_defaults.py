"""What the rules choose for whole layers, and the grids that those get."""

from pathlib import Path

import pytest

from tconv.hardware.device import target
from tconv.launch import triton_api, waves
from tconv.launch.layout import Layout
from tconv.launch.plan import fitted_launches, launches_for
from tconv.workloads import workload
from tests.kernels.contract import problems
from tests.oracle import Case, check
from tests.tasks import default_candidate

SM_90 = target("sm_90")


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(
    ("size", "kernel", "op", "stride"),
    [
        ((56, 56), (51, 5), "conv", 1),
        ((56, 56), (31, 31), "conv", 2),
        ((32, 32), (16, 16), "conv_transpose", 8),
        ((24, 24, 24), (7, 7, 7), "conv", 1),
        ((4096,), (1021,), "conv", 3),
    ],
)
def test_no_depthwise_layer_reaches_the_gemm(size, kernel, op, stride, dtype, layout):
    case = Case((8, 48, *size), (48, 1, *kernel), op, stride=stride, groups=48, dtype=dtype, layout=layout)
    for problem in problems(case):
        family, config = default_candidate(problem, SM_90)
        assert family.name.startswith("depthwise")
        assert config in family.space(problem, SM_90)


@pytest.mark.parametrize(
    ("name", "copies"),
    [
        ("large_filter_channels_last", [{"convert"}, {"convert"}, {"convert_x", "convert_y"}]),
        ("strided_token_major", [{"convert"}, {"convert", "repack"}, {"convert_y"}]),
        ("filters_for_each_sample", [set()] * 3),
    ],
)
def test_an_operand_is_copied_where_it_would_be_gathered_for_every_tap(name, copies):
    (layer,) = workload.read(Path(__file__).parents[2] / "kernels" / "cliffs.json", name)
    configs = [default_candidate(layer.problem(own), SM_90).config for own in layer.passes]
    assert [{key for key in config if key.startswith(("convert", "repack"))} for config in configs] == copies


@pytest.mark.parametrize(("registers", "programs"), [(32, 16), (128, 4), (129, 3), (168, 3), (169, 2)])
def test_registers_limit_the_programs_on_an_sm(registers, programs, monkeypatch):
    problem = problems(Case((2, 8, 9), (8, 1, 2), groups=8, layout="contiguous"), output_layout="contiguous")[
        0
    ]
    (launch,) = launches_for(problem, default_candidate(problem, SM_90), SM_90)
    monkeypatch.setattr(triton_api, "registers", lambda binary: registers)
    assert waves.resident_programs(launch._replace(warps=4), SM_90) == programs


@pytest.mark.parametrize("kind", ["fprop", "wgrad"])
@pytest.mark.parametrize("resident_warps", [6, 12])
def test_a_looping_launch_takes_one_wave_or_many(kind, resident_warps, monkeypatch):
    case = Case(
        (16, 96, 112, 112), (96, 1, 7, 7), padding=3, groups=96, dtype="bfloat16", layout="contiguous"
    )
    (problem,) = (own for own in problems(case) if own.kind == kind)
    candidate = default_candidate(problem, SM_90)
    candidate = candidate._replace(config=candidate.config | {"warps_per_sm": resident_warps * 4 // 3})
    room = resident_warps // candidate.config["warps"]
    monkeypatch.setattr(waves, "resident_programs", lambda launch, device: room)
    asked, fitted = (own(problem, candidate, SM_90) for own in (launches_for, fitted_launches))
    assert 1 < asked[0].programs / room / SM_90.sms < 2
    assert not 1 < fitted[0].programs / room / SM_90.sms < 1.9
    assert triton_api.binaries(asked) == triton_api.binaries(fitted)


@pytest.mark.parametrize("op", ["conv", "conv_transpose"])
def test_a_weight_that_is_expanded_from_one_value_gets_a_default(op):
    for problem in problems(Case((1, 4, 8, 8), (4, 4, 4, 4), op, stride=2))[:2]:
        expanded = problem._replace(w=Layout((0, 0, 0, 0)))
        family, config = default_candidate(expanded, SM_90)
        assert config in family.space(expanded, SM_90)


@pytest.mark.kernel
def test_a_repack_ignores_the_stride_of_an_axis_of_one_cell(device, launched, triton_backend):
    case = Case((1, 8, 20), (8, 1, 12), groups=8, dtype="bfloat16")
    x, w, bias = case.tensors(device)
    w = w.detach().as_strided(w.shape, (12, 101, 1)).requires_grad_()
    check(case, device, tensors=[x, w, bias])
    assert "repack" in launched[1].candidate.config
