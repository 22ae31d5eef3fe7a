"""The judgement of kernels/check_budgets.py. `make budgets` runs it on real compiles."""

import json
import runpy
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "kernels"
script = runpy.run_path(str(FOLDER / "check_budgets.py"))
BUDGETS = {"instructions": {"a": {"forward": 20}}, "rough": {"a": {"forward": 1.1}}}
BUDGETS |= {"round trips": {"a": {"forward": 2}}}


def row(**changes):
    names = {"name": "a", "pass": "forward", "family": "gemm_gather", "width": "wide"}
    counts = {"spill_bytes": 0, "conflicts": 0, "store_waste": 1.0, "instructions_per_element": 20.0}
    counts |= {"round_trips": 1, "bytes_in_flight": 9000, "merge_us": 0}
    return names | counts | {"bound": 1.0, "least": 1.0, "rough": 1.0} | changes


@pytest.mark.parametrize(
    ("suite", "rows", "expected"),
    [
        ("reference", [row()], []),
        (
            "reference",
            [row(instructions_per_element=20.5)],
            ["reference a forward instructions is 20.50, over 20"],
        ),
        ("reference", [row(rough=1.2)], ["reference a forward rough is 1.20, over 1.1"]),
        ("reference", [row(round_trips=3)], ["reference a forward round trips is 3.00, over 2"]),
        (
            "reference",
            [row(bytes_in_flight=7000)],
            ["reference a forward bytes missing in flight is 1000.00, over 0"],
        ),
        (
            "fused",
            [row(round_trips=4), row(family="fused_backward", round_trips=2, merge_us=5)],
            [
                "fused fused_backward worst round_trips is 2.00, over 1",
                "fused worst merge_us is 5.00, over 4",
            ],
        ),
        ("recorded", [row(spill_bytes=8)], ["recorded a forward spill_bytes is 8.00, over 0"]),
        ("recorded", [row(conflicts=3)], ["recorded a forward bank conflicts is 3.00, over 0"]),
        ("recorded", [row(store_waste=8)], ["recorded a forward store waste is 8.00, over 6.66667"]),
        (
            "recorded",
            [row(rough=2), row(rough=2, width="narrow")],
            ["recorded narrow mean rough is 2.00, over 1.5"],
        ),
        ("depthwise", [row(bound=3.5), *[row()] * 9], ["depthwise worst bound is 3.50, over 3"]),
        ("depthwise", [row(bound=0.25), row(bound=2.25)], ["depthwise mean bound is 1.50, over 1.3"]),
        ("cliffs", [row(), row(name="b", least=3.5)], ["cliffs b forward least is 3.50, over 3"]),
    ],
)
def test_figures_are_held_to_their_goals(suite, rows, expected):
    assert script["failures"](suite, rows, BUDGETS, {}) == expected


def test_a_known_miss_may_stay_but_not_get_worse():
    misses = {"recorded mean bound": {"reached": 2.5}}
    assert script["failures"]("recorded", [row(bound=2.4)], BUDGETS, misses) == []
    assert script["failures"]("recorded", [row(bound=2.6)], BUDGETS, misses) == [
        "recorded mean bound is 2.60, over 2.5"
    ]


@pytest.mark.parametrize("name", ["instruction_budgets", "traffic_budgets", "latency_budgets"])
def test_every_budget_is_checked(name):
    budgets = json.loads((FOLDER / f"{name}.json").read_text())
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
