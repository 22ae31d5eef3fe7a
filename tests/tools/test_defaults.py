"""Layers of kernels/check_defaults.py whose cheapest config spills, so that a default must pass it over."""

import runpy
from pathlib import Path

import pytest

script = runpy.run_path(str(Path(__file__).parents[2] / "kernels" / "check_defaults.py"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "family"),
    [
        (303, "depthwise_line"),
        (332, "gemm_gather"),
        (350, "narrow_wgrad"),
        (362, "pointwise_backward"),
        (413, "fused_backward"),
        (416, "narrow_wgrad"),
        (489, "depthwise_tile"),
    ],
)
def test_no_default_spills(seed, family):
    rows = script["findings"]((seed, 0))
    assert family in [row["default"].split()[0] for row in rows]
    assert [row["default"] for row in rows if row["spill_bytes"]] == []
