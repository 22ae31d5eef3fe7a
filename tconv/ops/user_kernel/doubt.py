"""When to check again a winner whose check has run on zeros, as a server's warm-up gives."""

import dataclasses
from collections.abc import Mapping

from tconv import torch_api
from tconv.hardware import gpu
from tconv.ops.user_kernel import cells
from tconv.ops.user_kernel.arguments import tensors_in
from tconv.ops.user_kernel.findings import Findings

# A look waits for the GPU, and some inputs stay zero for good. So after this many calls the looks thin out.
_EARLY_CALLS = 256


@dataclasses.dataclass
class Doubt:
    findings: Findings
    numbers: list[object]
    """The call's whole numbers, of which one may be a size of 0."""
    calls: int

    @classmethod
    def of(cls, findings: Findings | None, named: Mapping[str, object], calls: int) -> "Doubt | None":
        is_doubtful = findings and (findings.is_vacuous or findings.void_inputs)
        return cls(findings, _numbers(named), calls) if findings and is_doubtful else None

    def is_due(self, named: Mapping[str, object]) -> bool:
        """Counts a call, and says whether a check could now find more."""
        self.calls += 1
        has_doubled = self.calls.bit_count() == 1
        if (self.calls > _EARLY_CALLS and not has_doubled) or (
            (device := gpu.current()) and gpu.is_capturing(device)
        ):
            return False
        _, is_vacuous, void_inputs = self.findings
        # The inputs that are zero need not be why the outputs were.
        is_overdue = has_doubled and (not void_inputs or self.calls >= _EARLY_CALLS)
        if is_vacuous and (is_overdue or (not void_inputs and _numbers(named) != self.numbers)):
            return True
        tensors = tensors_in(named)
        with torch_api.unobserved():
            return not all(cells.is_void(tensors[name]) for name in void_inputs)


def _numbers(named: Mapping[str, object]) -> list[object]:
    return [value for value in named.values() if type(value) is int]
