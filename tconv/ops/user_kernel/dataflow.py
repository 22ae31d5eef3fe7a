"""Which values of a kernel's IR each value is computed from."""

import collections
from collections.abc import Callable, Iterable, Sequence

from tconv.launch.triton_api.ttir import IrBlock, IrKernel, IrOperation, IrValue

_BRANCHES = ("cf.br", "cf.cond_br", "cf.switch")


class Dataflow:
    def __init__(self, kernel: IrKernel) -> None:
        self.operations = [op for function in kernel.functions.values() for op in function.walk()]
        self.makers = {result: op for op in self.operations for result in op.results}
        """The operation that makes each value. A block's argument has none."""
        self.sources: dict[IrValue, list[IrValue]] = collections.defaultdict(list)
        self.loop_bounds: list[IrValue] = []
        self._functions = kernel.functions
        for operation in self.operations:
            self._link(operation)

    def behind(
        self, values: Iterable[IrValue], sources_of: Callable[[IrValue], Iterable[IrValue]]
    ) -> set[IrValue]:
        """These values, their sources, the sources of those, and so on."""
        found = set(values)
        waiting = list(found)
        while waiting:
            fresh = set(sources_of(waiting.pop())) - found
            found |= fresh
            waiting += fresh
        return found

    def name_of(self, value: IrValue) -> str:
        """That of the operation that makes it, if any does."""
        return self.makers[value].name if value in self.makers else ""

    def _link(self, operation: IrOperation) -> None:
        name, operands, results, regions, detail = operation
        blocks = [block for region in regions for block in region]
        if name == "scf.for":
            for targets in (results, blocks[0].arguments[1:]):
                self._pair(targets, operands[3:], _yielded(blocks[0]))
            self._join(blocks[0].arguments[:1], operands[:3])
            self.loop_bounds += operands[:3]
        elif name == "scf.while":
            self._pair(blocks[0].arguments, operands, _yielded(blocks[1]))
            for targets in (results, blocks[1].arguments):
                self._pair(targets, _yielded(blocks[0])[1:])
        elif name == "scf.if":
            self._pair(results, *map(_yielded, blocks))
        elif name == "tt.call":
            callee = self._functions[detail]
            self._pair(callee.regions[0][0].arguments, operands)
            self._pair(results, *(op.operands for op in callee.walk() if op.name == "tt.return"))
        elif name == "tt.func":
            # The bindings do not tell where a branch leads.
            passed = [value for op in operation.walk() if op.name in _BRANCHES for value in op.operands]
            for argument in (argument for block in blocks[1:] for argument in block.arguments):
                self._join([argument], [value for value in passed if value.type == argument.type])
        else:
            inner = [argument for block in blocks for argument in block.arguments]
            self._join(
                [*results, *inner], [*operands, *(value for block in blocks for value in _yielded(block))]
            )

    def _pair(self, targets: Sequence[IrValue], *lists: Sequence[IrValue]) -> None:
        for target, *sources in zip(targets, *lists, strict=False):
            self.sources[target] += sources

    def _join(self, targets: Sequence[IrValue], sources: Sequence[IrValue]) -> None:
        for target in targets:
            self.sources[target] += sources


def _yielded(block: IrBlock) -> list[IrValue]:
    return block.operations[-1].operands
