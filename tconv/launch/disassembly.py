"""Counts what one thread of a compiled kernel executes, from its SASS or AMDGCN."""

import re
from typing import NamedTuple


class Instruction(NamedTuple):
    name: str
    target: int | None = None
    """For a branch, the position of the instruction that it goes to."""
    l1_bytes: int = 0
    is_global_load: bool = False


class Counts(NamedTuple):
    registers: int
    spill_bytes: int
    instructions: float
    """Issued by one thread, those that are predicated off included."""
    l1_bytes: float
    """Moved by one thread's loads, stores and shuffles, in global, shared and local memory."""
    uses_tensor_cores: bool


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
    weights = _executions(code, trips, _loads_per_trip(ptx) if ptx and not guarded else None)
    return Counts(
        registers,
        spill_bytes,
        sum(weights),
        sum(weight * instruction.l1_bytes for weight, instruction in zip(weights, code, strict=True)),
        any(map(_is_dot, code)),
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


def _executions(code: list[Instruction], trips: float, loads_per_trip: int | None) -> list[float]:
    """How often each instruction runs. A loop that loads nothing only waits, and runs once."""
    weights = [1.0] * len(code)
    branches = [
        (at, instruction.target) for at, instruction in enumerate(code) if instruction.target is not None
    ]
    loops = [(target, at) for at, target in branches if target <= at]

    def loads(loop: tuple[int, int]) -> int:
        return sum(instruction.is_global_load for instruction in code[loop[0] : loop[1] + 1])

    main = max(loops, key=lambda loop: (loads(loop), loop[1] - loop[0]), default=None)
    if main is None or not loads(main):
        return weights  # There is no loop, or it was unrolled in full.
    first, last = main
    copies = max(round(loads(main) / loads_per_trip), 1) if loads_per_trip else 1
    if copies > 1:
        # ptxas unrolled it, and put shorter copies for the remainder behind the same entry test.
        start, end = next(((at, target) for at, target in branches if at < first and target > last), main)
        weights[start + 1 : end] = [0.0] * (end - start - 1)
    weights[first : last + 1] = [trips / copies] * (last + 1 - first)
    return weights


def _loads_per_trip(ptx: str) -> int:
    """The global loads in the loop before ptxas had a chance to unroll it."""
    labels = {match[1]: match.start() for match in re.finditer(r"^(\$L__BB\w+):", ptx, re.MULTILINE)}
    bodies = [
        ptx[labels[match[1]] : match.start()] for match in re.finditer(r"bra(?:\.uni)?\s+(\$L__BB\w+)", ptx)
    ]
    return max((len(re.findall(r"\bld\.global|\bcp\.async\.c[ag]", body)) for body in bodies), default=0)


def _read_sass(listing: str) -> tuple[list[Instruction], int, int]:
    rows = [
        (int(address, 16), name, operands, guard)
        for address, guard, name, operands in re.findall(
            r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+\s+)?([A-Z][\w.]*)([^;]*);", listing
        )
        if name != "NOP" and guard.strip() != "@!PT"
    ]
    # Behind the last exit lie only the paths that wait or trap, and if it is conditional the end of a loop.
    last = max(at for at, row in enumerate(rows) if row[1] == "EXIT")
    last = next(at for at in range(last, len(rows)) if rows[at][1] in ("EXIT", "BRA") and not rows[at][3])
    rows = rows[: last + 1]
    code = []
    for _, name, operands, _ in rows:
        opcode, target = name.split(".")[0], None
        if opcode == "BRA" and (address := re.search(r"0x([0-9a-f]+)\s*$", operands)):
            target = sum(row[0] < int(address[1], 16) for row in rows)
        code.append(Instruction(name, target, _sass_l1_bytes(name), opcode in ("LDG", "LDGSTS")))
    registers, stack = (_number(rf"\b{label}:(\d+)", listing) for label in ("REG", "STACK"))
    return code, registers, stack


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
