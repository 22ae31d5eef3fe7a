"""Counts what one thread of a compiled kernel executes, from its SASS or AMDGCN."""

import re
from typing import NamedTuple

from tconv.launch.latency import RoundTrips, Scoreboards, round_trips

_NO_SCOREBOARD = 7
# An address, a guard, a name and operands, and then the two words of the machine code.
_SASS_ROW = re.compile(
    r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+\s+)?([A-Z][\w.]*)([^;]*);\s*/\* 0x\w+ \*/\s*/\* 0x(\w+) \*/"
)


class Instruction(NamedTuple):
    name: str
    target: int | None = None
    """For a branch, the position of the instruction that it goes to."""
    l1_bytes: int = 0
    is_global_load: bool = False
    scoreboards: Scoreboards = Scoreboards()


class Counts(NamedTuple):
    registers: int
    spill_bytes: int
    instructions: float
    """Issued by one thread, those that are predicated off included."""
    l1_bytes: float
    """Moved by one thread's loads, stores and shuffles, in global, shared and local memory."""
    uses_tensor_cores: bool
    round_trips: RoundTrips
    """To memory, in series. None are seen in AMD's code."""


class _Loop(NamedTuple):
    """A kernel's code, in the parts that run."""

    before: list[Instruction]
    body: list[Instruction] = []  # noqa: RUF012
    after: list[Instruction] = []  # noqa: RUF012
    copies: int = 1
    """The source's trips in one run of the body."""


def count(listing: str, ptx: str | None, trips: float, guarded: bool = False) -> Counts:
    """`trips` is the mean trip count of the kernel's one loop in the source.

    If `guarded`, loops that only a NaN reaches end the kernel, and are not counted.

    `ptx` is None for AMD. There nothing shows how far a short loop was unrolled, so it counts too high.
    """
    if ptx is None:
        code, registers, spill_bytes = _read_amdgcn(listing)
    else:
        code, registers, spill_bytes = _read_sass(listing)
    if guarded:
        code = _without_guard(code)
    # A loop of dots is too long for ptxas to unroll.
    before, body, after, copies = _loop_in(code, _loads_per_trip(ptx) if ptx and not guarded else None)
    once, runs = before + after, trips / copies
    waits = round_trips(runs, *([step.scoreboards for step in part] for part in (before, body, after)))
    return Counts(
        registers,
        spill_bytes,
        len(once) + runs * len(body),
        sum(step.l1_bytes for step in once) + runs * sum(step.l1_bytes for step in body),
        any(map(_is_dot, code)),
        waits._replace(each_trip=waits.each_trip / copies),
    )


def _is_dot(instruction: Instruction) -> bool:
    return bool(re.match(r"(H|HG|D|UTCH)MMA|v_mfma", instruction.name))


def _without_guard(code: list[Instruction]) -> list[Instruction]:
    """Cuts the code at the last branch or exit that bypasses the work after the test for a NaN."""
    test = next(
        at for at, step in enumerate(code) if re.match(r"[FD]SETP\.(NAN|NEU|NUM)|v_cmp_[uo]_f", step.name)
    )
    loops = [
        (target, at) for at, (_, target, *_) in enumerate(code) if target is not None and test < target <= at
    ]
    starts = [start for start, end in loops if any(step.is_global_load for step in code[start:end])]
    # A short guard is unrolled in full, and then shows by its dots.
    guard = min(starts + [at for at in range(test, len(code)) if _is_dot(code[at])])
    bypasses = (
        at for at in range(guard - 1, test, -1) if code[at].name == "EXIT" or (code[at].target or 0) > guard
    )
    return code[: next(bypasses, guard) + 1]


def _loop_in(code: list[Instruction], loads_per_trip: int | None) -> _Loop:
    """A loop that loads nothing only waits, and runs once."""
    branches = [
        (at, instruction.target) for at, instruction in enumerate(code) if instruction.target is not None
    ]
    loops = [(target, at) for at, target in branches if target <= at]

    def loads(loop: tuple[int, int]) -> int:
        return sum(instruction.is_global_load for instruction in code[loop[0] : loop[1] + 1])

    main = max(loops, key=lambda loop: (loads(loop), loop[1] - loop[0]), default=None)
    if main is None or not loads(main):
        return _Loop(code)  # There is no loop, or it was unrolled in full.
    first, last = main
    copies = max(round(loads(main) / loads_per_trip), 1) if loads_per_trip else 1
    start, end = first, last + 1
    if copies > 1:
        # ptxas unrolled it, and put shorter copies for the remainder behind the same entry test.
        skips = ((at + 1, target) for at, target in branches if at < first and target > last)
        start, end = next(skips, (start, end))
    return _Loop(code[:start], code[first : last + 1], code[end:], copies)


def _loads_per_trip(ptx: str) -> int:
    """The global loads in the loop before ptxas had a chance to unroll it."""
    labels = {match[1]: match.start() for match in re.finditer(r"^(\$L__BB\w+):", ptx, re.MULTILINE)}
    bodies = [
        ptx[labels[match[1]] : match.start()] for match in re.finditer(r"bra(?:\.uni)?\s+(\$L__BB\w+)", ptx)
    ]
    return max((len(re.findall(r"\bld\.global|\bcp\.async\.c[ag]", body)) for body in bodies), default=0)


def _read_sass(listing: str) -> tuple[list[Instruction], int, int]:
    rows = [
        (int(address, 16), name, operands, guard, int(control, 16))
        for address, guard, name, operands, control in _SASS_ROW.findall(listing)
        if name != "NOP" and guard.strip() != "@!PT"
    ]
    # Behind the last exit lie only the paths that wait or trap, and if it is conditional the end of a loop.
    last = max(at for at, row in enumerate(rows) if row[1] == "EXIT")
    last = next(at for at in range(last, len(rows)) if rows[at][1] in ("EXIT", "BRA") and not rows[at][3])
    rows = rows[: last + 1]
    code = []
    for _, name, operands, _, control in rows:
        opcode, target = name.split(".")[0], None
        if opcode == "BRA" and (address := re.search(r"0x([0-9a-f]+)\s*$", operands)):
            target = sum(row[0] < int(address[1], 16) for row in rows)
        scoreboards = _scoreboards(name, operands, control)
        code.append(
            Instruction(name, target, _sass_l1_bytes(name), scoreboards.loaded_bytes > 0, scoreboards)
        )
    registers, stack = (_number(rf"\b{label}:(\d+)", listing) for label in ("REG", "STACK"))
    return code, registers, stack


def _scoreboards(name: str, operands: str, control: int) -> Scoreboards:
    """In an instruction's second word, bits 46 to 48 name the one that it sets, 52 to 57 those awaited."""
    opcode, *modifiers = name.split(".")
    loaded_bytes = 0
    if opcode in ("LDG", "LDGSTS"):
        bits = next((int(each.lstrip("US")) for each in modifiers if each.lstrip("US").isdecimal()), 32)
        loaded_bytes = bits // 8
    awaits = [(at, 0) for at in range(6) if control >> 52 + at & 1]
    if opcode == "DEPBAR" and (counted := re.search(r"SB(\d), 0x(\w+)", operands)):
        awaits.append((int(counted[1]), int(counted[2], 16)))
    sets = control >> 46 & 7
    return Scoreboards(
        loaded_bytes, None if sets == _NO_SCOREBOARD else sets, opcode == "LDGDEPBAR", (*awaits,)
    )


def _sass_l1_bytes(name: str) -> int:
    """A narrower access takes as much of L1's time as one of 4 bytes."""
    opcode, *modifiers = name.split(".")
    if opcode in ("LDSM", "STSM"):
        return 4 * int(modifiers[-1]) if modifiers[-1] in ("2", "4") else 4
    if opcode in ("LDG", "STG", "LDGSTS", "LDS", "STS", "LDL", "STL", "SHFL"):
        return 16 if "128" in modifiers else 8 if "64" in modifiers else 4
    return 0


def _read_amdgcn(listing: str) -> tuple[list[Instruction], int, int]:
    rows: list[tuple[str, str]] = []
    labels = {}
    for label, name, operands in re.findall(r"^(\.LBB\w+):|^\t([a-z]\w+)([^;\n]*)", listing, re.MULTILINE):
        if label:
            labels[label] = len(rows)
        elif name != "s_nop":
            rows.append((name, operands.strip()))
    code = []
    for name, operands in rows:
        l1_bytes = 0
        if re.match(r"(global|buffer|scratch)_(load|store)|ds_", name):
            width = re.search(r"dwordx(\d)|_b(64|96|128)", name)
            l1_bytes = 4 if not width else 4 * int(width[1]) if width[1] else int(width[2]) // 8
            l1_bytes *= 2 if re.match(r"ds_(read|write)2", name) else 1
        target = labels.get(operands) if "branch" in name else None
        code.append(Instruction(name, target, l1_bytes, bool(re.match(r"(global|buffer)_load", name))))
    registers = _number(r"\.vgpr_count:\s+(\d+)", listing)
    return code, registers, _number(r"\.private_segment_fixed_size:\s+(\d+)", listing)


def _number(pattern: str, listing: str) -> int:
    (text,) = re.findall(pattern, listing)
    return int(text)
