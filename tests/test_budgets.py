"""The judgement of kernels/check_budgets.py. `make budgets` runs it on real compiles."""

import json
import runpy
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "kernels"
script = runpy.run_path(str(FOLDER / "check_budgets.py"))
BUDGETS = {"a": {"forward": 20}}


def row(**changes):
    return {
        "name": "a",
        "pass": "forward",
        "spill_bytes": 0,
        "instructions_per_element": 20.0,
        "ratio": 1.0,
    } | changes


@pytest.mark.parametrize(
    ("suite", "rows", "expected"),
    [
        ("reference", [row()], []),
        (
            "reference",
            [row(instructions_per_element=20.5)],
            ["reference a forward instructions is 20.50, over 20"],
        ),
        ("recorded", [row(spill_bytes=8)], ["recorded a forward spill_bytes is 8.00, over 0"]),
        ("depthwise", [row(ratio=3.5), *[row()] * 9], ["depthwise a forward ratio is 3.50, over 3.0"]),
        ("depthwise", [row(ratio=0.25), row(ratio=2.25)], ["depthwise mean is 1.50, over 1.3"]),
    ],
)
def test_figures_are_held_to_their_goals(suite, rows, expected):
    assert script["failures"](suite, rows, BUDGETS, {}) == expected


def test_a_known_miss_may_stay_but_not_get_worse():
    misses = {"recorded mean": {"reached": 2.5}}
    assert script["failures"]("recorded", [row(ratio=2.4)], BUDGETS, misses) == []
    assert script["failures"]("recorded", [row(ratio=2.6)], BUDGETS, misses) == [
        "recorded mean is 2.60, over 2.5"
    ]


def test_every_budget_is_checked():
    budgets = json.loads((FOLDER / "instruction_budgets.json").read_text())
    checked = {(record["name"], name) for record, name in script["passes_of"](script["SUITES"]["reference"])}
    assert checked == {(layer, name) for layer, passes in budgets.items() for name in passes}


def test_an_epilogue_over_its_budget_or_with_a_spill_fails():
    rows = [
        {"name": "a", "activation": activation, "added": added, "spill_bytes": spill_bytes}
        for activation, added, spill_bytes in [
            ("relu", 4, 0),
            ("relu", 4.1, 0),
            ("silu", 15, 0),
            ("silu", 9, 8),
        ]
    ]
    assert script["epilogue_failures"](rows) == [
        "a with relu adds 4.10 and spills 0",
        "a with silu adds 9.00 and spills 8",
    ]
