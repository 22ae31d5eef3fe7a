"""What a launch must leave in its arguments, by the user's reference."""

import math
from collections.abc import Mapping

from torch import Tensor

from tconv.errors import ArgumentError
from tconv.ops.user_kernel import cells
from tconv.ops.user_kernel.arguments import tensors_in
from tconv.ops.user_kernel.effects import Output
from tconv.ops.user_kernel.sample import Sample
from tconv.ops.user_kernel.tolerance import is_near

Answer = dict[str, tuple[Tensor, bool]]
"""Each expected tensor, and whether a launch must set it although it holds those values already."""


def answer_of(sample: Sample) -> Answer:
    outputs, before = _from_reference(sample), sample.arguments.tensors()

    def are_near(first: Tensor, second: Tensor) -> bool:
        return is_near(
            *(tensor if tensor.is_signed() else tensor.double() for tensor in (first.detach(), second))
        )

    def is_overwritten(name: str) -> bool:
        # A reference may leave out that the kernel adds to a tensor of zeros.
        is_suspect = are_near(before[name], outputs[name]) and not cells.is_void(outputs[name])
        return is_suspect and are_near(_from_reference(sample, name)[name], outputs[name])

    return {name: (values, is_overwritten(name)) for name, values in outputs.items()}


def as_stored(values: Tensor, argument: Tensor, output: Output) -> Tensor:
    """Floats keep their own type, which may be more precise than the argument's."""
    if argument.dtype in cells.FLOATS.values():
        return values
    return cells.as_stored(values.to(argument.dtype), output)


def _from_reference(sample: Sample, cleared: str | None = None) -> dict[str, Tensor]:
    spec, arguments = (
        sample.spec,
        sample.arguments.within(sample.arguments.copies(sample.arguments.places)),
    )
    assert spec.reference
    tensors = tensors_in(arguments)
    if cleared:  # Integers get zeros, the likeliest to be harmless as an index or a count.
        tensors[cleared].fill_(math.nan if tensors[cleared].is_floating_point() else 0)
    spec.zero(arguments)
    if spec.pre_hook:
        spec.pre_hook(arguments | sample.configs[0].all_kwargs(), reset_only=True)
    answer, subject = spec.reference(arguments), f"the reference of {spec.name}"
    if not isinstance(answer, Mapping):
        raise ArgumentError(f"{subject} must return a dict of tensors by name, not a {type(answer).__name__}")
    outputs = tensors_in(answer)
    for name in (*outputs, *(name for name, value in answer.items() if not tensors_in({name: value}))):
        if name not in tensors or name not in outputs:
            raise ArgumentError(
                f"{subject} must return tensors for some of {', '.join(tensors)}, not {name!r}"
            )
        tensor, values = tensors[name], outputs[name]
        if values.shape != tensor.shape and (
            values.numel() != tensor.numel() or min(values.dim(), tensor.dim()) > 1
        ):
            raise ArgumentError(
                f"{subject} gives {list(values.shape)} for {name}, which is {list(tensor.shape)}"
            )
    return {
        name: tensor.detach().to(tensors[name].device).reshape(tensors[name].shape)
        for name, tensor in outputs.items()
    }
