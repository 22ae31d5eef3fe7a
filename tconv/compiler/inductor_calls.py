"""Has Inductor's wrapper call tconv's kernels on its own buffers, with no dispatcher in between.

For an operator with two results, the wrapper reads:

    tconv_buf0 = DirectCall("one_pass", [0, 1])
    ...
    buf0 = empty_strided_cuda(...)
    buf1 = empty_strided_cuda(...)
    buf0, buf1, = tconv_buf0((buf0, buf1, ), (), x, weight, None, None, 'fprop', ...)

It takes the results back under the buffers' names. So where PyTorch serves, nothing is copied, and the graph
does not depend on who wins.
"""

from collections.abc import Sequence
from typing import Any

import torch

from tconv import torch_api

Untyped = Any
"""One of Inductor's own objects, such as a buffer."""

V, ir, fallback_handler = map(torch_api.inductor, ("V", "ir", "fallback_handler"))


def lowered(operator: Untyped, *arguments: Untyped) -> Untyped:
    """The results of an operator that has a binder. Its tensors must already lie as it should get them."""
    if V.graph.cpp_wrapper or V.graph.fx_wrapper:  # There is no Python to write the call in.
        return fallback_handler(operator, add_to_fallback_set=False)(*arguments)
    with V.graph.fake_mode:
        examples, tensors, others, unflatten = torch_api.as_external_call(operator, *arguments)
    is_alone = isinstance(examples, torch.Tensor)
    layouts = [ir.FallbackKernel.tensor_to_layout(each) for each in ([examples] if is_alone else examples)]
    results = tuple(map(ir.TensorBox.create, _Call(operator, layouts, tensors, others, unflatten).results))
    return results[0] if is_alone else results


class _Result(ir.Buffer):  # type: ignore[name-defined]
    """One after the first, which is the call itself."""

    def __init__(self, layout: Untyped, call: "_Call") -> None:
        super().__init__(name=None, layout=layout)
        self.call, self.name = call, V.graph.register_buffer(self)

    def get_defining_op(self) -> "_Call":
        return self.call

    def should_allocate(self) -> bool:
        return True


class _Call(ir.ExternKernel):  # type: ignore[name-defined]
    def __init__(
        self,
        operator: Untyped,
        layouts: Sequence[Untyped],
        tensors: Sequence[Untyped],
        others: Sequence[Untyped],
        unflatten: Untyped,
    ) -> None:
        super().__init__(None, layouts[0], self.unwrap_storage(tensors), tuple(others), op_overload=operator)
        self.name, self.unflatten = V.graph.register_buffer(self), unflatten
        self.results: list[Untyped] = [self, *(_Result(layout, self) for layout in layouts[1:])]
        self.mutation_outputs = [
            ir.MutationOutput(ir.NoneLayout(device=self.get_device()), argument, self)
            for argument, declared in zip(self.arguments, operator._schema.arguments, strict=True)
            if declared.alias_info and declared.alias_info.is_write
        ]
        V.graph.register_operation(self)

    @property
    def arguments(self) -> Sequence[Untyped]:
        return self.unflatten(self.inputs, self.constant_args)[0]

    def get_outputs(self) -> list[Untyped]:
        return [*self.results, *self.mutation_outputs]

    def should_allocate(self) -> bool:
        return True

    def codegen(self, wrapper: Untyped) -> None:
        call, arguments = f"tconv_{self.name}", self.arguments
        tensors = [at for at, argument in enumerate(arguments) if isinstance(argument, ir.IRNode)]
        wrapper.add_import_once("from tconv.compiler.binding import DirectCall")
        wrapper.header.writeline(f"{call} = DirectCall({self.op_overload._opname!r}, {tensors})")
        names = [result.name if _is_written(result) else None for result in self.results]
        sizes = [size for size in self.constant_args if getattr(size, "free_symbols", None)]
        written = map(wrapper.val_to_arg_str, [tuple(dict.fromkeys(sizes)), *arguments])
        results, buffers = ("".join(f"{name or absent}, " for name in names) for absent in ("_", "None"))
        wrapper.writeline(f"{results}= {call}(({buffers}), {', '.join(written)})")


def _is_written(result: Untyped) -> bool:
    """Inductor drops one that nothing reads."""
    return result.name not in V.graph.removed_buffers and 0 not in result.get_size()
