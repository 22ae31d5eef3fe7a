"""Writes a plan as C++, for AOTInductor. The source holds the very binaries that were checked."""

from collections.abc import Sequence
from pathlib import Path

from tconv.hardware.device import DeviceInfo
from tconv.launch import triton_api
from tconv.launch.launch import Launch
from tconv.launch.layout import VECTOR_BYTES, Layout
from tconv.launch.plan import scratch_of
from tconv.launch.tensors import Problem, TensorSpec


def definitions(name: str, problem: Problem, launches: Sequence[Launch], info: DeviceInfo) -> list[str]:
    """The last is the function, which takes the tensors that the problem has, but those with a stand-in.

    Other plans may have the others too.
    """
    taken = [spec.name for spec in problem.tensors if spec.is_present and not spec.stand_in]
    found, first = [Path(__file__).with_name("launching.h").read_text()], f"tensor_{taken[0]}"
    body = [
        f"auto copy_of_{spec.name} = tconv::align(tensor_{spec.name}, {VECTOR_BYTES});"
        for spec in problem.tensors
        if spec.name in taken and spec.is_given and spec.aligned
    ]
    body += [
        f"auto tensor_{spec.name} = tconv::scratch({first}, {_bytes_of(spec)});"
        for spec in scratch_of(problem, launches)
    ]
    for launch in launches:
        image = triton_api.image(launch, info)
        kernel, binary = f"tconv_kernel_{image.hash}", "\\x" + image.binary.hex(" ").replace(" ", "\\x")
        facts = f'"{image.name}", {image.threads}, {image.shared_bytes}'
        found.append(
            f'alignas(16) static const char {kernel}_binary[] = "{binary}";\n'
            f"static tconv::Kernel {kernel}({kernel}_binary, {facts});"
        )
        arguments = map(_argument, image.arguments)
        body.append(f"{kernel}.launch({first}, {launch.programs}, {', '.join(arguments)});")
    parameters = ", ".join(f"AtenTensorHandle tensor_{tensor}" for tensor in taken)
    return [*found, "\n    ".join([f"static void {name}({parameters}) {{", *body]) + "\n}"]


def _bytes_of(spec: TensorSpec) -> int:
    return Layout(spec.strides).span(spec.shape) * spec.dtype.itemsize


def _argument(argument: TensorSpec | bytes) -> str:
    if isinstance(argument, TensorSpec):
        return f"tconv::address(tensor_{argument.stand_in or argument.name})"
    return f"uint{8 * len(argument)}_t{{{int.from_bytes(argument, 'little')}u}}"
