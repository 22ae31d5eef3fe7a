"""A family loses configs or changes their keys only with its revision, since users' caches hold them."""

import collections
import dataclasses
import json
import runpy
from pathlib import Path

import pytest

from tconv.hardware.device import target
from tconv.ops import task_of
from tconv.workloads.workload import parse_layer
from tests.fused.support import fused_layer, pointwise_layer
from tests.kernels.contract import CASES, layer_of, works
from tests.tasks import ALL_FAMILIES, FAMILIES

ROOT = Path(__file__).parents[2]
FILE, SIZES = "tests/data/config_keys.json", "tests/data/space_sizes.json"
RECORDED = {(row["name"], row["revision"]): row for row in json.loads((ROOT / FILE).read_text())}
PROBLEMS = [problem for case in CASES.values() for problem in works(case)]
CAUSAL = {"op": "causal", "input": [2, 8, 16], "weight": [8, 4]}
OTHERS = (fused_layer(), parse_layer(CAUSAL), parse_layer(CAUSAL | {"op": "causal_update"}))
OTHERS += (parse_layer({"op": "causal_states", "input": [1, 8, 16], "state_length": 3}),)
OTHERS += (pointwise_layer(norm_before="relu"),)
PROBLEMS += [layer.problem(name) for layer in OTHERS for name in layer.passes]
PROBLEMS += layer_of(CASES["depthwise_3x3"], activation="silu").companions("forward")


def complaint(family, recorded):
    """What is wrong and what to do about it, or None."""
    spaces = [family.space(problem, target("sm_90")) for problem in PROBLEMS if family.supports(problem)]
    forms = {frozenset(config) for space in spaces for config in space}
    required, keys = frozenset.intersection(*forms), frozenset.union(*forms)
    row = {
        "name": family.name,
        "revision": family.revision,
        "required": sorted(required),
        "optional": sorted(keys - required),
    }
    line = json.dumps(row)
    if (old := recorded.get((family.name, family.revision))) is None:
        return f"{family.name} has no record at revision {family.revision}. Add this line to {FILE}:\n{line}"
    if old == row:
        return None
    known = {*old["required"], *old["optional"]}
    if changed := (required ^ set(old["required"])) | (known - keys):
        return (
            f"{family.name} has changed the keys {sorted(changed)}, so stored configs no longer fit. "
            "Undo that, or add a key with `optional`, or raise the family's revision. "
            f"After a new revision, this test gives the line for {FILE}."
        )
    if not all(any(config.keys() <= known for config in space) for space in spaces):
        return (
            f"{family.name} needs the new keys {sorted(keys - known)} for some problems. "
            "Add them with `optional`, or raise the family's revision. "
            f"Only if it did not take those problems before, replace its line in {FILE} with:\n{line}"
        )
    return (
        f"{family.name} has the new optional keys {sorted(keys - known)}. If a config without them means "
        f"what it did, keep the revision and replace its line in {FILE} with:\n{line}"
    )


@pytest.mark.parametrize("family", ALL_FAMILIES, ids=lambda family: family.name)
def test_config_keys_are_those_of_the_revision(family):
    found = complaint(family, RECORDED)
    assert found is None, found


@pytest.mark.long
def test_no_space_shrinks_within_a_revision():
    """A rule that picks a default may also bound the space, so a change to it can drop stored configs."""
    drawn_layer = runpy.run_path(str(ROOT / "kernels" / "check_defaults.py"))["drawn_layer"]
    sizes, recorded = collections.Counter(), json.loads((ROOT / SIZES).read_text())
    for layer in (parse_layer(drawn_layer(seed) | {"tf32": True}) for seed in range(100)):
        for problem in map(layer.problem, layer.passes):
            for family in task_of(problem).families:
                sizes[f"{family.name} {family.revision}"] += len(family.space(problem, target("sm_90")))
    shrunk = [name for name, size in sizes.items() if size < recorded.get(name, 0)]
    assert not shrunk, "Give these their configs back, or raise the revision and write its `upgrade`."
    assert dict(sizes) == recorded, f"If no config is lost, write this to {SIZES}:\n{json.dumps(sizes)}"


def planted(change, revision=1):
    """A family that takes any problem, with a change to its space."""
    space = [{"tile": 4, "warps": 1}, {"tile": 8, "warps": 1}, {"tile": 8, "warps": 1, "split": 2}]
    return dataclasses.replace(
        FAMILIES[0],
        name="planted",
        revision=revision,
        scope=FAMILIES[0].scope._replace(passes=("fprop", "dgrad", "wgrad")),
        fits=lambda problem: True,
        space=lambda problem, device: [new for config in space for new in change(config, problem)],
    )


def without(key, config):
    return {name: value for name, value in config.items() if name != key}


BEFORE = {
    ("planted", 1): {"name": "planted", "revision": 1, "required": ["tile", "warps"], "optional": ["split"]}
}
BREAKING = {
    "added": lambda config, problem: [config | {"stages": 2}],
    "added for one pass": lambda config, problem: [
        config | {"stages": 2} if problem.kind == "wgrad" else config
    ],
    "renamed": lambda config, problem: [without("tile", config) | {"block": config["tile"]}],
    "removed": lambda config, problem: [without("warps", config)],
    "optional, and removed": lambda config, problem: [without("split", config)],
    "optional, and now required": lambda config, problem: [{"split": 1} | config],
}


def with_its_line(advice):
    row = json.loads(advice.splitlines()[-1])
    return BEFORE | {(row["name"], row["revision"]): row}


@pytest.mark.parametrize("change", BREAKING)
def test_a_planted_change_passes_only_with_a_new_revision(change):
    assert complaint(planted(lambda config, problem: [config]), BEFORE) is None
    assert "raise the family's revision" in complaint(planted(BREAKING[change]), BEFORE)
    revised = planted(BREAKING[change], revision=2)
    assert "has no record at revision 2" in (advice := complaint(revised, BEFORE))
    assert complaint(revised, with_its_line(advice)) is None


def test_a_planted_optional_key_needs_only_a_record():
    family = planted(lambda config, problem: [config, config | {"stages": 2}])
    assert "keep the revision" in (advice := complaint(family, BEFORE))
    assert complaint(family, with_its_line(advice)) is None
