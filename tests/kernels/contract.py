"""The cases that every family is held to, and the means to make one family run them."""

import contextlib
import functools
import json
import math
import random
from pathlib import Path
from unittest import mock

import torch

import tconv
from tconv.hardware import gpu
from tconv.hardware.device import target
from tconv.launch import triton_api
from tconv.launch.family import Candidate
from tconv.ops.causal.kernels import backward
from tconv.ops.conv.layer import PASSES
from tconv.runtime import plan_cache
from tconv.runtime.decision import Decision
from tconv.workloads import workload
from tests.oracle import Case, answers, assert_right, check
from tests.tasks import FAMILIES, default_candidate

CASES = {
    "depthwise_3x3": Case((2, 24, 9, 10), (24, 1, 3, 3), padding=1, groups=24, dtype="bfloat16"),
    "depthwise_3x3_stride2": Case(
        (2, 16, 11, 9), (16, 1, 3, 3), stride=2, padding=1, groups=16, dtype="float16"
    ),
    "depthwise_nchw": Case((2, 3, 9, 14), (3, 1, 3, 5), padding=(1, 2), groups=3, layout="contiguous"),
    "depthwise_causal": Case((2, 12, 37), (12, 1, 4), padding="causal", groups=12, dtype="bfloat16"),
    "depthwise_3d": Case(
        (1, 6, 4, 5, 7),
        (6, 1, 2, 3, 2),
        stride=(1, 2, 1),
        padding=1,
        dilation=(2, 1, 2),
        groups=6,
        dtype="float64",
    ),
    "depthwise_transposed": Case(
        (2, 8, 5, 4), (8, 1, 4, 4), "conv_transpose", stride=2, padding=1, groups=8, dtype="bfloat16"
    ),
    "depthwise_7x7": Case((2, 4, 10, 9), (4, 1, 7, 7), padding=3, groups=4, dtype="bfloat16"),
    "aligned_rows": Case(
        (2, 3, 12, 24), (3, 1, 3, 3), padding=1, groups=3, dtype="bfloat16", layout="contiguous"
    ),
    "aligned_rows_stride2": Case(
        (2, 2, 10, 40), (2, 1, 5, 5), stride=2, padding=2, groups=2, dtype="float16", layout="contiguous"
    ),
    "odd_line": Case((2, 3, 301), (3, 1, 3), padding=16, dilation=16, groups=3, layout="contiguous"),
    "large_filter": Case(
        (2, 2, 11, 24), (2, 1, 9, 13), padding=(4, 6), groups=2, dtype="bfloat16", layout="contiguous"
    ),
    "tiny_plane": Case(
        (3, 2, 7, 6), (2, 1, 9, 9), padding=(4, 3), groups=2, dtype="bfloat16", layout="contiguous"
    ),
    "long_filter": Case(
        (2, 2, 139), (2, 1, 41), padding="causal", groups=2, dtype="float16", layout="contiguous"
    ),
    "tall_filter": Case(
        (1, 2, 9, 8), (2, 1, 43, 3), padding=(20, 1), groups=2, dtype="bfloat16", layout="contiguous"
    ),
    "transposed_multiplier": Case((2, 3, 5, 6), (3, 2, 3, 3), "conv_transpose", stride=2, groups=3),
    "multiplier": Case((2, 3, 8, 7), (6, 1, 3, 3), padding="same", stride=2, groups=3, layout="contiguous"),
    "narrow_groups": Case((2, 12, 7, 9), (24, 4, 3, 3), padding=1, groups=3, dtype="bfloat16"),
    "narrow_stride2": Case(
        (2, 40, 9, 8), (40, 8, 3, 3), stride=2, padding=1, groups=5, dtype="float16", layout="contiguous"
    ),
    "narrow_3d": Case((1, 8, 4, 5, 6), (8, 4, 3, 3, 3), padding=1, groups=2, dtype="bfloat16"),
    "narrow_1d": Case(
        (2, 16, 50), (32, 4, 7), stride=4, padding=3, groups=4, dtype="bfloat16", layout="contiguous"
    ),
    "width_24": Case((2, 48, 6, 7), (48, 24, 3, 3), padding=1, groups=2, dtype="bfloat16"),
    "unet_nchw": Case(
        (2, 32, 4, 8), (32, 16, 2, 2), "conv_transpose", stride=2, dtype="float16", layout="contiguous"
    ),
    "few_outputs": Case(
        (2, 32, 5, 6),
        (32, 3, 4, 4),
        "conv_transpose",
        stride=2,
        padding=1,
        dtype="bfloat16",
        layout="contiguous",
    ),
    "wide_groups": Case((2, 128, 5, 8), (144, 64, 3, 2), stride=(2, 1), padding=1, groups=2, dtype="float16"),
    "unet": Case((2, 64, 5, 6), (64, 32, 2, 2), "conv_transpose", stride=2, dtype="bfloat16"),
    "vocoder": Case((2, 20, 21), (20, 9, 7), "conv_transpose", stride=3, padding=2, layout="contiguous"),
    "transposed_3d": Case(
        (1, 4, 3, 4, 3),
        (4, 3, 3, 2, 3),
        "conv_transpose",
        stride=(2, 1, 4),
        dilation=(1, 2, 2),
        padding=[(1, 0), 0, 1],
        output_padding=(1, 1, 0),
        groups=2,
        dtype="float64",
    ),
}

EDGE_CASES = json.loads((Path(__file__).parents[1] / "data" / "edge_cases.json").read_text())


def edge_case(record):
    return Case(**{name: value for name, value in record.items() if name not in ("name", "what", "expect")})


def layer_of(case, **changes):
    fields = {name: value for name, value in vars(case).items() if name != "twist"}
    return workload.parse_layer({**fields, **changes})


def problems(case, **changes):
    """The three passes of a case."""
    return list(map(layer_of(case, **changes).problem, PASSES))


def works(case, **changes):
    """Those, and the one-pass backward if the case has one."""
    layer = layer_of(case, **changes).with_alternatives()
    return list(map(layer.problem, layer.passes))


def pairs(cases):
    """Each family, with the names of the cases of which it supports a pass."""
    return [
        (family.name, name)
        for family in FAMILIES
        for name, case in cases.items()
        if any(family.supports(problem) for problem in works(case))
    ]


@functools.cache
def sample_case(family):
    """The first 16-bit case, of several groups, in which a family is the default or else is supported."""
    supported = [CASES[name] for owner, name in pairs(CASES) if owner == family]
    usable = [case for case in supported if "16" in case.dtype and case.groups > 1]

    def is_default(case):
        return any(
            default_candidate(problem, target("sm_90")).family.name == family for problem in works(case)
        )

    return next(filter(is_default, usable), usable[-1])


def own_launch(family, launches):
    """The launch of the kernel that bears the family's name, as opposed to those that prepare or reduce."""
    (launch,) = (launch for launch in launches if launch.kernel.__name__ == family.name)
    return launch


def family_named(name):
    return next(family for family in FAMILIES if family.name == name)


@contextlib.contextmanager
def selecting(decide):
    """Has `decide(problem, info)` stand in for `select`, wherever it gives a decision."""
    select = plan_cache.select

    def patched(op, problem, device, *rest, **named):
        return decide(problem, gpu.info_of(device)) or select(op, problem, device, *rest, **named)

    with mock.patch.object(plan_cache, "select", patched):
        yield


def the_pair_serves():
    """Keeps the one-pass backward from taking the place of dgrad and wgrad."""
    unfused = Decision(None, "not under test", cacheable=False)
    return selecting(lambda problem, info: unfused if problem.kind == "backward" else None)


@contextlib.contextmanager
def only(family, seed=None, form=None):
    """Has `family` serve the passes that it supports, and the default kernels the others.

    It takes its default config, or with a seed a random one, with the values in `form` where its
    space has them. Yields the list of the choices made.
    """
    chosen = []

    def decide(problem, device):
        if not family.supports(problem):
            return Decision(default_candidate(problem, device), "not under test", cacheable=False)
        space = family.space(problem, device)
        default = family.default(problem, device)
        assert default in space
        space = [config for config in space if (form or {}).items() <= config.items()] or space
        chosen.append(Candidate(family, default if seed is None else random.Random(seed).choice(space)))
        return Decision(chosen[-1], "under test", cacheable=False)

    pair = contextlib.nullcontext() if family is backward.FAMILY else the_pair_serves()
    with selecting(decide), pair, tconv.options(backend="triton"):
        yield chosen


def check_family(family, case, device, launched, seed=None, form=None, **arguments):
    """Checks a case, and that the family's kernel ran with the chosen config for each pass it supports."""
    launched.clear()
    with only(family, seed, form) as chosen:
        check(case, device, **arguments)
    if family is backward.FAMILY:
        assert launched.kinds == ["fprop", "backward"]
        chosen = chosen[-1:]  # The forward pass has asked too, to know what it must keep.
    else:
        assert sorted(launched.kinds) == ["dgrad", "fprop", "wgrad"]
    assert [plan.candidate for plan in launched if family.supports(plan.problem)] == chosen
    assert all(own_launch(plan.candidate.family, plan.launches) for plan in launched)
    return chosen


def assert_compiled(family, launched):
    """The interpreter and the compiler accept different programs."""
    launches = [
        launch for plan in launched if plan.candidate.family.name == family for launch in plan.launches
    ]
    assert all(triton_api.compile_launch(launch, target("sm_90")).kernel for launch in launches)


def assert_gradient_stays_in_place(family, case, device, launched, *candidate):
    tensors = case.tensors(device)
    launched.clear()
    with only(family_named(family), *candidate):
        output = case.run(*tensors)
        gradient = case.gradient_for(output)
        gradient[(0, 1) + (1,) * case.rank] = math.inf
        is_one_pass = family == backward.FAMILY.name
        input_gradient, *_ = torch.autograd.grad(output, tensors[: 1 + is_one_pass], gradient)
    assert_right(input_gradient, answers(case, tensors, gradient)[1])
    assert all(
        plan.candidate.family.name == family
        for plan in launched
        if family_named(family).supports(plan.problem)
    )
    assert sorted(launched.kinds) == ["backward" if is_one_pass else "dgrad", "fprop"]
