"""The configs that change a plan's structure: copies, slices, and the ways to pose a GEMM."""

import math
import random

import pytest

from tconv.hardware.device import target
from tests.kernels.contract import (
    CASES,
    assert_compiled,
    assert_gradient_stays_in_place,
    check_family,
    family_named,
    problems,
)
from tests.kernels.pipelines import require_right
from tests.oracle import Case

BY_ROWS = {"dtype": "bfloat16", "layout": "contiguous"}
LAYERS = CASES | {
    "token_major": Case((2, 8, 45), (8, 1, 11), stride=2, padding=5, groups=8, dtype="bfloat16"),
    "7x7_of_8": Case((1, 8, 9, 6), (8, 1, 7, 7), padding=3, groups=8, dtype="float16"),
    "9x13_of_8": Case((1, 8, 6, 18), (8, 1, 9, 13), padding=(4, 6), groups=8, dtype="bfloat16"),
    "9x9_on_5x5": Case((2, 8, 5, 5), (8, 1, 9, 9), padding=4, groups=8, **BY_ROWS),
    "strided_11x5": Case(
        (1, 2, 14, 24), (4, 1, 11, 5), stride=(3, 2), padding=6, groups=2, layout="contiguous"
    ),
    "107_taps": Case((2, 2, 120), (2, 1, 107), padding=(9,), groups=2, layout="contiguous"),
    "even_stride": Case((2, 6, 5, 24), (8, 3, 2, 8), stride=(1, 4), padding=(1, 4), groups=2, **BY_ROWS),
    "padded_rows": Case((2, 4, 48), (8, 2, 7), stride=4, padding=2, groups=2, **BY_ROWS),
    "17_channels": Case((2, 17, 5, 6), (16, 17, 2, 2), dtype="bfloat16"),
    "many_weights": Case((1, 72, 6), (104, 72, 9), padding=2, **BY_ROWS),
    "many_weights_alone": Case((1, 72, 6), (104, 72, 9), bias=False, padding=2, **BY_ROWS),
}

FORMS = [
    ("depthwise_tile", "token_major", {"convert": 1}, "relayout"),
    ("depthwise_tile", "depthwise_3x3", {"repack": 1, "vector": 4}, "relayout"),
    ("depthwise_slide", "7x7_of_8", {"repack": 1, "vector": 2}, "relayout"),
    ("depthwise_loop", "9x13_of_8", {"repack": 1, "vector": 2, "tile_h": 2, "tile_w": 2}, "relayout"),
    ("depthwise_loop", "strided_11x5", {"tile_h": 1, "tile_w": 4}, None),
    ("depthwise_loop", "107_taps", {"tile_w": 8}, None),
    ("depthwise_wgrad", "token_major", {"convert_y": 1}, "relayout"),
    ("depthwise_wgrad", "9x9_on_5x5", {"convert_x": 1, "convert_y": 1, "tile_h": 1}, "relayout"),
    ("depthwise_wgrad", "aligned_rows", {"walkers": 4, "tile_h": 4}, None),
    ("depthwise_wgrad", "strided_11x5", {"slice_taps": 40, "tile_h": 2, "tile_w": 2}, None),
    ("depthwise_wgrad", "107_taps", {"slice_taps": 40, "tile_w": 8}, None),
    ("depthwise_banded", "9x13_of_8", {"convert": 1, "block_m": 64}, "relayout"),
    ("depthwise_banded_wgrad", "9x13_of_8", {"convert_x": 1, "convert_y": 1, "strip": 32}, "relayout"),
    ("narrow_stream", "narrow_groups", {"columns": 4, "positions": 16}, None),
    ("narrow_stream", "narrow_stride2", {"columns": 2, "convert": 1, "repack": 1}, "relayout"),
    ("narrow_stream", "narrow_3d", {"columns": 3}, None),
    ("narrow_wgrad", "narrow_groups", {"columns": 4}, None),
    ("narrow_wgrad", "narrow_stride2", {"columns": 2, "convert_x": 1}, "relayout"),
    ("gemm_gather", "narrow_1d", {"pack": 4, "convert": 1, "repack": 1}, "relayout"),
    ("gemm_gather", "narrow_1d", {"pack": 2, "fold": 1, "convert": 0}, None),
    ("gemm_gather", "narrow_3d", {"pack": 2}, None),
    ("gemm_gather", "narrow_stride2", {"fold": 1}, None),
    ("gemm_gather", "vocoder", {"fold": 1, "repack": 0}, None),
    ("gemm_gather", "unet", {"fold": 1}, None),
    ("gemm_gather", "unet_nchw", {"fold": 1, "convert": 0, "repack": 0}, None),
    ("gemm_gather", "unet_nchw", {"fold": 0, "convert": 1, "repack": 1}, "relayout"),
    ("gemm_gather", "few_outputs", {"fold": 1}, None),
    ("gemm_gather", "even_stride", {"unfold": 1, "block_m": 64}, None),
    ("gemm_gather", "padded_rows", {"unfold": 1, "block_m": 64}, None),
    ("gemm_gather", "17_channels", {"block_m": 64}, None),
    ("gemm_wgrad", "narrow_1d", {"pack": 2, "convert_x": 1}, "relayout"),
    ("gemm_wgrad", "few_outputs", {"convert_x": 1, "convert_y": 1}, "relayout"),
    ("gemm_wgrad", "narrow_3d", {"pack": 2}, None),
    ("gemm_wgrad", "unet_nchw", {"convert_x": 0, "convert_y": 0}, None),
    ("gemm_wgrad", "even_stride", {"unfold": 1}, None),
    ("gemm_wgrad", "padded_rows", {"unfold": 1}, None),
    ("gemm_wgrad", "17_channels", {"block_k": 32}, None),
    ("gemm_wgrad", "many_weights", {"block_m": 128, "block_n": 128}, "reduce_and_turn"),
    ("gemm_wgrad", "many_weights_alone", {"block_m": 128, "block_n": 128}, "reduce_and_turn"),
]
each_form = pytest.mark.parametrize(("family", "case", "form", "helper"), FORMS)


@each_form
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.kernel
@pytest.mark.long
def test_each_form_is_right_and_keeps_infinities_in_place(
    family, case, form, helper, compiled, device, launched
):
    case = LAYERS[case]
    tensors = case.tensors(device)
    chosen = check_family(family_named(family), case, device, launched, 1, form)
    assert any(form.items() <= config.items() for _, config in chosen)
    assert helper in {None, *(launch.kernel.__name__ for plan in launched for launch in plan.launches)}
    if compiled:
        assert_compiled(family, launched)
    tensors[0].data[(0, 1) + (2,) * case.rank] = math.inf
    assert check_family(family_named(family), case, device, launched, 1, form, tensors=tensors)
    assert_gradient_stays_in_place(family, case, device, launched, 1, form)


@each_form
@pytest.mark.parametrize("way", ["sm_90", pytest.param("sm_80", marks=pytest.mark.slow)])
@pytest.mark.ptx
def test_each_form_is_right_as_compiled(family, case, form, helper, way, launched, ptx_runs):
    family = family_named(family)
    for problem in filter(family.supports, problems(LAYERS[case])):
        if configs := [row for row in family.space(problem, target(way)) if form.items() <= row.items()]:
            require_right(problem, family, random.Random(way).choice(configs), way)
    assert {family.name, helper} <= {None, *(run.kernel.name for run in ptx_runs)}
