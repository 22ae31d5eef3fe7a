"""The commands `check` and `profile`."""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tconv.errors import ArgumentError, KernelError
from tconv.hardware.device import DEFAULT_TARGET, DeviceInfo, target
from tconv.launch.family import Candidate
from tconv.launch.floor import floor_us
from tconv.workloads import workload
from tools.ptxrun import check, traffic
from tools.ptxrun.check import AnyPass
from tools.ptxrun.executor import Counts, require_core
from tools.ptxrun.ptx import PtxError
from tools.ptxrun.toolchain import BuildError

Row = dict[str, Any]


def _check(
    problem: AnyPass, candidate: Candidate, info: DeviceInfo, options: argparse.Namespace
) -> tuple[Row, str]:
    checked = check.check(problem, candidate, info, options.work)
    outcome = "skipped" if not checked.ran else "FAILED" if checked.fault else "right"
    note = checked.fault or ("" if checked.same_binaries else "in other binaries than the whole layer's")
    return {"outcome": outcome, **checked._asdict()}, f"  {outcome} {note}".rstrip()


def _profile(
    problem: AnyPass, candidate: Candidate, info: DeviceInfo, options: argparse.Namespace
) -> tuple[Row, str]:
    profiles = traffic.profile(problem, candidate, info, options.blocks)
    totals = {
        "floor_us": floor_us(problem, info),
        "bound_us": sum(one.bound_us for one in profiles),
        "least_us": sum(one.least_us for one in profiles),
        "rough_us": sum(one.rough_us for one in profiles),
    }
    lines = [f"  {_figures(totals)}"]
    launches = []
    for one in profiles:
        figures = {name: value for name, value in one._asdict().items() if not isinstance(value, tuple)}
        times = {
            f"{name}_us": value for name, value in (one.bounds._asdict() | one.strains._asdict()).items()
        }
        launches.append({"kernel": one.run.kernel.name, **figures, **times, **one.run.counts._asdict()})
        lines += _describe(one, options.lines)
    return {**totals, "launches": launches}, "\n".join(lines)


def _describe(one: traffic.Profile, sources: int) -> Iterator[str]:
    counts = one.run.counts
    yield (
        f"  {one.run.kernel.name}: {one.programs} blocks, "
        f"{one.trips:.1f} trips ({one.claimed_trips:.1f} claimed), "
        f"warp instructions {counts.instructions:.3g} PTX and {one.sass_instructions:.3g} SASS"
    )
    yield f"    {_accesses(counts)}; {counts.block_sectors / one.programs:.0f} sectors loaded a block"
    yield f"    least us: {_figures(one.bounds._asdict())}; rough us: {_figures(one.strains._asdict())}"
    for source, opcode, of_line in traffic.by_source(one.run)[:sources]:
        if of_line.wavefronts:
            yield f"    {of_line.wavefronts / counts.wavefronts:4.0%} {source} {opcode}: {_accesses(of_line)}"


def _figures(figures: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.1f}" for name, value in figures.items())


def _accesses(counts: Counts) -> str:
    kinds = {
        "loads": (counts.load_requests, counts.load_bytes, counts.load_sectors, counts.load_lines),
        "stores": (counts.store_requests, counts.store_bytes, counts.store_sectors, counts.store_lines),
    }
    parts = [
        f"{requests:.3g} {kind} of {size / requests:.0f} B "
        f"in {sectors / requests:.1f} sectors, {lines / requests:.1f} lines"
        for kind, (requests, size, sectors, lines) in kinds.items()
        if requests
    ]
    if shared := counts.shared_wavefronts:
        parts.append(f"{shared:.3g} shared wavefronts, {counts.shared_conflicts / shared:.0%} conflicts")
    return "; ".join(parts)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m tools.ptxrun", description="Runs tconv's compiled PTX on the CPU."
    )
    commands = parser.add_subparsers(required=True)
    checking = commands.add_parser("check", help="compare values with torch's in float64, on smaller layers")
    checking.add_argument("--work", type=float, default=5e7, help="shrink to about this many multiply-adds")
    checking.set_defaults(command=_check)
    profiling = commands.add_parser(
        "profile", help="count the accesses of whole layers, and bound their times"
    )
    profiling.add_argument("--blocks", type=int, default=64, help="the blocks sampled in a launch; 0 for all")
    profiling.add_argument(
        "--lines", type=int, default=0, help="show this many of the costliest source lines"
    )
    profiling.set_defaults(command=_profile)
    for command in (checking, profiling):
        command.add_argument("workload", type=Path)
        command.add_argument("--target", default=DEFAULT_TARGET)
        command.add_argument("--only", metavar="GLOB", help="only the layers whose names match")
        command.add_argument(
            "--configs", type=int, default=1, help="the default and random others, for each pass"
        )
        command.add_argument("--json", action="store_true", help="print one JSON object a line")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        layers, info = workload.read(options.workload, options.only), target(options.target)
        require_core()
    except (ArgumentError, BuildError) as error:
        sys.exit(str(error))
    failures = 0
    passes = [(layer, pass_name) for layer in layers for pass_name in layer.passes]
    for layer, pass_name in passes:
        problem = layer.problem(pass_name)
        for candidate in check.candidates(problem, info, options.configs):
            try:
                row, text = options.command(problem, candidate, info, options)
            except (KernelError, PtxError) as error:
                outcome = "FAILED" if isinstance(error, PtxError) else "skipped"
                row, text = {"outcome": outcome, "fault": str(error)}, f"  {outcome} {error}"
            failures += row.get("outcome") == "FAILED"
            label = {
                "name": layer.name,
                "pass": pass_name,
                "family": candidate.family.name,
                "config": candidate.config,
            }
            print(
                json.dumps(label | row) if options.json else f"{layer.name} {pass_name}: {candidate}\n{text}",
                flush=True,
            )
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
