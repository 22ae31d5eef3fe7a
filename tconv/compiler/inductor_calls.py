"""Has Inductor's wrapper call tconv's kernels on its own buffers, with no dispatcher in between.

For an operator with two results, the wrapper reads:

    tconv_buf0 = DirectCall("one_pass", [0, 1])
    ...
    buf0 = empty_strided_cuda(...)
    buf1 = empty_strided_cuda(...)
    tconv_memo = current_memo()
    buf0, buf1, = tconv_buf0(tconv_memo, (buf0, buf1, ), (), (x, weight, None, None, 'fprop', ...))

It takes the results back under the buffers' names. So where PyTorch serves, nothing is copied, and the graph
does not depend on who wins.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node, map_arg

from tconv import dynamo_api, torch_api

Untyped = Any
"""One of Inductor's own objects, such as a buffer."""

V, ir, fallback_handler = map(torch_api.inductor, ("V", "ir", "fallback_handler"))
register_graph_pattern, CallFunctionVarArgs = map(
    torch_api.inductor, ("register_graph_pattern", "CallFunctionVarArgs")
)


def lowered(operator: Untyped, *arguments: Untyped) -> Untyped:
    """The results of an operator that has a binder. Its tensors must already lie as it should get them."""
    if V.graph.cpp_wrapper or V.graph.fx_wrapper:  # There is no Python to write the call in.
        return fallback_handler(operator, add_to_fallback_set=False)(*arguments)
    return Call.results_of(operator, *arguments)


def replaces(operator: Untyped, when: Callable[..., bool]) -> Callable[[Callable[..., Untyped]], Untyped]:
    """Registers a function to be traced in an operator's place. It and `when` take the node's arguments."""

    def register(replacement: Callable[..., Untyped]) -> Untyped:
        def replace(match: Untyped, *arguments: Untyped) -> None:
            inputs = match.output_node().all_input_nodes

            def traced(*values: Untyped) -> Untyped:
                return replacement(*map_arg(arguments, dict(zip(inputs, values, strict=True)).__getitem__))

            match.replace_by_example(traced, inputs)

        def is_due(match: Untyped) -> bool:
            return when(*fakes_of(match.output_node()))

        patterns = torch_api.last_patterns("post_grad")
        register_graph_pattern(CallFunctionVarArgs(operator), is_due, pass_dict=patterns)(replace)
        return replacement

    return register


def fakes_of(node: Node) -> Untyped:
    """A node's arguments, with each tensor as the graph has it."""
    return map_arg(node.args, lambda arg: arg.meta["val"])


def as_in_the_graph(buffers: Sequence[Untyped], fakes: Sequence[Untyped]) -> list[Untyped]:
    """Each with its exact strides: padded rows would make it another problem than the eager call's."""
    pairs = zip(buffers, fakes, strict=True)
    return [
        None if arg is None else ir.ExternKernel.require_exact_strides(arg, fake.stride())
        for arg, fake in pairs
    ]


class _Result(ir.InputsKernel):  # type: ignore[name-defined]
    """One after the first, which is the call itself. Inductor takes no plainer class for a stored tensor."""

    def __init__(self, layout: Untyped, call: "Call") -> None:
        super().__init__(name=None, layout=layout, inputs=[])
        self.call, self.name = call, V.graph.register_buffer(self)

    def get_defining_op(self) -> "Call":
        return self.call

    def should_allocate(self) -> bool:
        return True


class Call(ir.ExternKernel):  # type: ignore[name-defined]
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
            for argument in itertools.compress(self.arguments, dynamo_api.is_changed_by(operator))
        ]
        V.graph.register_operation(self)

    @classmethod
    def results_of(cls, operator: Untyped, *arguments: Untyped) -> Untyped:
        with V.graph.fake_mode:
            examples, tensors, others, unflatten = torch_api.as_external_call(operator, *arguments)
        is_alone = isinstance(examples, torch.Tensor)
        layouts = [
            ir.FallbackKernel.tensor_to_layout(each) for each in ([examples] if is_alone else examples)
        ]
        results = tuple(map(ir.TensorBox.create, cls(operator, layouts, tensors, others, unflatten).results))
        return results[0] if is_alone else results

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
        wrapper.add_import_once("from tconv.compiler.binding import DirectCall, current_memo")
        if not hasattr(wrapper, "tconv_memo"):  # Each function of the graph's has a wrapper of its own.
            wrapper.tconv_memo = "tconv_memo"
            wrapper.writeline(f"{wrapper.tconv_memo} = current_memo()")
        wrapper.header.writeline(f"{call} = DirectCall({dynamo_api.name_of(self.op_overload)!r}, {tensors})")
        names = [result.name if _is_written(result) else None for result in self.results]
        sizes = [size for size in self.constant_args if getattr(size, "free_symbols", None)]
        # Python builds a tuple of constants once, and a list at every call.
        values = [tuple(each) if isinstance(each, list) else each for each in arguments]
        varying, *written = map(wrapper.val_to_arg_str, [tuple(dict.fromkeys(sizes)), *values])
        results, buffers = ("".join(f"{name or absent}, " for name in names) for absent in ("_", "None"))
        wrapper.writeline(
            f"{results}= {call}({wrapper.tconv_memo}, ({buffers}), {varying}, ({', '.join(written)}))"
        )


def _is_written(result: Untyped) -> bool:
    """Inductor drops one that nothing reads."""
    return result.name not in V.graph.removed_buffers and 0 not in result.get_size()
