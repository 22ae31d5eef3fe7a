"""Layers on which each pipelined loop goes round its shared buffers, and the means to run one as PTX."""

import dataclasses
from typing import NamedTuple

import torch

from tconv.hardware.device import target
from tconv.launch.family import Candidate
from tconv.launch.plan import Plan
from tests import tasks
from tests.kernels.contract import problems
from tests.oracle import Case


class Pipeline(NamedTuple):
    """One pass of a case with a bias, and the part of its family's space that is meant."""

    family: str
    kind: str
    case: Case
    tile: dict
    asynchronous: bool = True
    """Whether its dots are wgmma on sm_90."""

    @property
    def problem(self):
        (problem,) = (problem for problem in problems(self.case) if problem.kind == self.kind)
        return problem._replace(tf32=problem.dtype == torch.float32)

    def configs(self, family, arch):
        """One for each number of stages."""
        space = family.space(self.problem, target(arch))
        by_stages = {row["stages"]: row for row in reversed(space) if self.tile.items() <= row.items()}
        assert by_stages.keys() == {row["stages"] for row in space}
        return list(by_stages.values())


_LARGE = Case((24, 2, 32, 56), (2, 1, 13, 13), padding=6, groups=2, dtype="bfloat16", layout="contiguous")
_NARROW = Case((2, 16, 48, 16), (16, 4, 3, 3), padding=1, groups=4, dtype="bfloat16")
_WIDEST_NARROW = Case((2, 64, 16, 16), (64, 32, 3, 3), padding=1, groups=2, dtype="float16")
_WIDE = Case((2, 64, 16, 16), (128, 32, 3, 3), padding=1, groups=2, dtype="bfloat16")
_WIDE_TF32 = dataclasses.replace(_WIDE, dtype="float32")
# Its tiles lie along the sum, so that only their rounding stands between a load and the dot.
_POINTWISE_TF32 = Case((2, 64, 16, 16), (128, 32, 1, 1), groups=2, layout="contiguous")
_UPSAMPLING = Case((2, 64, 8, 8), (64, 8, 3, 3), "conv_transpose", stride=2, padding=1, dtype="float16")
_GEMM = {"block_m": 64, "block_n": 32, "block_k": 32, "warps": 4}

PIPELINES = {
    "banded": Pipeline("depthwise_banded", "fprop", _LARGE, {"block_m": 64, "block_n": 64, "block_k": 32}),
    "banded_wgrad": Pipeline("depthwise_banded_wgrad", "wgrad", _LARGE, {"strip": 64, "warps": 4}),
    "banded_wgrad_narrow_strip": Pipeline("depthwise_banded_wgrad", "wgrad", _LARGE, {"strip": 32}, False),
    "stream": Pipeline("narrow_stream", "fprop", _NARROW, {"positions": 32}, False),
    "narrow_wgrad": Pipeline("narrow_wgrad", "wgrad", _WIDEST_NARROW, {"rows": 1, "warps": 4}, False),
    "gather": Pipeline("gemm_gather", "fprop", _WIDE, _GEMM),
    "gather_tf32": Pipeline("gemm_gather", "fprop", _WIDE_TF32, _GEMM),
    "gather_guarded": Pipeline("gemm_gather", "dgrad", _UPSAMPLING, _GEMM | {"fold": 1, "repack": 1}),
    "gemm_wgrad": Pipeline("gemm_wgrad", "wgrad", _WIDE, _GEMM),
    "gemm_wgrad_tf32": Pipeline("gemm_wgrad", "wgrad", _WIDE_TF32, _GEMM),
    "gemm_wgrad_tf32_pointwise": Pipeline("gemm_wgrad", "wgrad", _POINTWISE_TF32, _GEMM),
}


def require_right(problem, family, config, arch):
    """Compares one pass with float64. It is shaped for one SM, so that its loops make many trips."""
    cpu = torch.device("cpu")
    plan = Plan(problem, Candidate(family, config), target(arch)._replace(sms=1), cpu)
    tasks.require_right(problem, plan)
