"""Compiles the default configs of random realistic layers for sm_90. Needs no GPU.

It lists those that spill, and those that score far worse than another config of their family. It exits with
status 1 if any spills.
"""

import argparse
import contextlib
import json
import multiprocessing
import random
import sys
from typing import Any

from tconv.errors import KernelError
from tconv.hardware.device import target
from tconv.launch.estimate import estimate
from tconv.launch.family import Candidate, family_of
from tconv.launch.floor import floor_us
from tconv.ops import task_of
from tconv.workloads import workload

CHANNELS = (24, 32, 40, 48, 64, 72, 80, 96, 112, 128, 144, 160, 192, 240, 256, 320, 384, 512, 672, 768, 1152)
SIDES = {
    1: (75, 128, 202, 256, 500, 1024, 1501, 4096),
    2: (7, 8, 14, 19, 28, 32, 56, 64, 112),
    3: (8, 14, 16, 32),
}
CELLS = 2**25
"""About as many as the larger of x and y has."""
SUSPECT, FAR = 3.0, 1.5
"""A default that scores so many floors is compared with others. One so much worse than the best is listed."""

Record = dict[str, Any]


def drawn_layer(seed: int) -> Record:
    draw = random.Random(seed)
    kind = draw.choice(
        ["depthwise"] * 3 + ["grouped"] * 3 + ["transposed", "fused", "pointwise", "pointwise"]
    )
    rank = 2 if kind in ("fused", "pointwise") else draw.choice((1, 1, 2, 2, 2, 2, 3))
    inputs = outputs = groups = draw.choice(CHANNELS)
    taps, stride, size = 3, draw.choice((1, 1, 2)), [draw.choice(SIDES[rank])] * rank
    record: Record = {
        "dtype": draw.choice(("bfloat16", "bfloat16", "float16", "float32")),
        "layout": "channels_last" if kind == "pointwise" else draw.choice(("channels_last", "contiguous")),
        "bias": draw.random() < 0.4,
    }
    activation = draw.choice(("relu", "relu6", "silu", "hardswish"))
    if kind == "depthwise":
        taps = draw.choice({1: (3, 4, 7, 15, 31), 2: (3, 3, 5, 7, 9, 13), 3: (3, 5)}[rank])
        record |= {"activation": activation} if draw.random() < 0.25 else {}
    elif kind == "grouped":
        groups, taps = (
            draw.choice([count for count in (2, 4, 8, 16, 32) if inputs % count == 0]),
            draw.choice((1, 3, 3)),
        )
        outputs *= draw.choice((1, 1, 2, 4))
    elif kind == "transposed":
        groups, taps, stride = draw.choice((1, 1, 4, inputs)), draw.choice((2, 3, 4)), 2
        outputs //= 2 if groups < inputs else 1
    elif kind == "fused":
        taps = draw.choice((3, 3, 5))
        trains = {"norm_after": "batch", "passes": ["fused_forward", "fused_backward", "statistics_backward"]}
        infers = {
            "norm_after": "running",
            "activation": activation,
            "passes": ["fused_forward", "pooling_forward"],
        }
        record |= {"norm_before": activation} | draw.choice((trains, trains, infers))
    else:
        narrow = draw.choice(CHANNELS[:16])
        groups, taps, stride, wide = 1, 1, 1, narrow * draw.choice((1, 3, 4, 6))
        expands: Record = {"norm_after": "batch", "passes": ["fused_forward", "statistics_backward"]}
        projects: Record = {"norm_before": activation, "gate": draw.random() < 0.4}
        inputs, outputs, norms = draw.choice(
            [
                (narrow, wide, expands),
                (wide, narrow, projects),
                (narrow, 2 * narrow, {"norm_before": "relu"} | expands),
            ]
        )
        record |= norms
    batch = min(max(CELLS // (max(inputs, outputs) * size[0] ** rank), 1), 256)
    first, second = (inputs, outputs) if kind == "transposed" else (outputs, inputs)
    return record | {
        "name": f"{kind}_{seed}",
        "op": "conv_transpose" if kind == "transposed" else "conv",
        "input": [batch, inputs, *size],
        "weight": [first, second // groups, *[taps] * rank],
        "groups": groups,
        "stride": stride,
        "padding": (taps - 1) // 2,
    }


def findings(seed_and_rivals: tuple[int, int]) -> list[Record]:
    (seed, rivals), info = seed_and_rivals, target("sm_90")
    layer, found = workload.parse_layer(record := drawn_layer(seed)), []
    for name in layer.passes:
        default = task_of(problem := layer.problem(name)).default(info)
        figures, floor = estimate(problem, default, info), floor_us(problem, info)
        scores = {str(default): figures.score / floor}
        if figures.score > SUSPECT * floor and not figures.spill_bytes:
            for config in _nearest(family_of(default.family).space(problem, info), default.config, seed)[
                :rivals
            ]:
                with contextlib.suppress(KernelError):
                    other = Candidate(default.family, config)
                    scores[str(other)] = estimate(problem, other, info).score / floor
        best = min(scores, key=scores.__getitem__)
        row = {"pass": name, "default": str(default), "spill_bytes": figures.spill_bytes}
        found.append(
            row | {"score": scores[str(default)], "best": best, "best_score": scores[best], "layer": record}
        )
    return found


def _nearest(space: list[Record], default: Record, seed: int) -> list[Record]:
    """The configs that differ from the default in one or two keys, in a random order."""
    near = [config for config in space if 1 <= len(config.items() ^ default.items()) <= 4]
    return random.Random(seed).sample(near, len(near))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=300)
    parser.add_argument("--first", type=int, default=0, help="the first layer's seed")
    parser.add_argument("--rivals", type=int, default=4, help="the configs to compare a poor default with")
    given = parser.parse_args()
    work, rows = [(given.first + at, given.rivals) for at in range(given.layers)], []
    with multiprocessing.get_context("spawn").Pool() as pool:
        for row in (row for found in pool.imap(findings, work) for row in found):
            rows.append(row)
            if row["spill_bytes"] or row["score"] > FAR * row["best_score"]:
                print(json.dumps(row), flush=True)
    spills, far = (
        sum(row["spill_bytes"] > 0 for row in rows),
        sum(r["score"] > FAR * r["best_score"] for r in rows),
    )
    print(
        f"Of {len(rows)} passes, {spills} spill, and {far} score over {FAR} times what another config does."
    )
    sys.exit(spills > 0)


if __name__ == "__main__":
    main()
