"""The file of a recorded call: a zip archive of a JSON header and of tensors' bytes. See docs/formats.md."""

import contextlib
import io
import math
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import torch

from tconv.errors import ArgumentError
from tconv.files import write_whole

SUFFIX = ".call"
FORMAT, VERSION = "tconv call", 1

_HEADER = "call.json"
_MOST_HEADER_BYTES = 2**26

Size = Annotated[int, msgspec.Meta(ge=0, le=2**48)]


class _Tagged(msgspec.Struct, tag_field="kind", tag=str.lower):
    pass


class Kernel(_Tagged):
    """A module's attribute, or what that wraps."""

    module: Annotated[str, msgspec.Meta(pattern=r"^\w[\w.-]*$")]
    name: str
    depth: Annotated[int, msgspec.Meta(ge=0, le=16)]


class Tensor(_Tagged):
    view: Size


class Reinterpreted(_Tagged):
    base: Tensor
    dtype: str


class Descriptor(_Tagged):
    fields: "dict[str, Value]"


class Float(_Tagged):
    """JSON has no infinity."""

    text: str


class Dtype(_Tagged):
    name: str


class Constexpr(_Tagged):
    value: "Value"


class Items(_Tagged):
    values: "list[Value]"
    is_list: bool


Value = (
    bool | int | str | Float | Tensor | Reinterpreted | Descriptor | Dtype | Constexpr | Items | Kernel | None
)


class View(msgspec.Struct):
    """Where a tensor lies. The archive has its elements, those along an axis of stride 0 only once."""

    memory: Size
    dtype: str
    offset: Size
    shape: list[Size]
    strides: list[Size]

    @property
    def torch_dtype(self) -> torch.dtype:
        if not isinstance(dtype := vars(torch).get(self.dtype), torch.dtype):
            raise ValueError(f"this torch has no dtype {self.dtype!r:.40}")
        return dtype

    @property
    def held_shape(self) -> list[int]:
        return [
            size if stride else min(size, 1) for size, stride in zip(self.shape, self.strides, strict=True)
        ]

    @property
    def bytes(self) -> int:
        return math.prod(self.held_shape) * self.torch_dtype.itemsize


class Config(msgspec.Struct):
    kwargs: dict[str, Value]
    options: dict[Literal["num_warps", "num_stages", "num_ctas", "maxnreg", "ir_override"], Value]
    hook: Size | None
    """The position of one of the autotuner's configs that has its `pre_hook`."""
    grid: list[int] | str
    """Or why it has none."""


class Header(msgspec.Struct):
    format: str
    version: int
    kernel: Kernel
    title: str
    key: str
    """A hash of the entry's key, which changes with the kernel's code."""
    bucket: list[str]
    arguments: dict[str, Value]
    positional: Size
    configs: Annotated[list[Config], msgspec.Meta(min_length=1)]
    """Those that the pruners have left."""
    memories: list[Size]
    """The size of each, in bytes."""
    views: list[View]
    void_inputs: tuple[str, ...]


class _Stamp(msgspec.Struct):
    format: str
    version: int


def write(path: Path, header: Header, contents: Iterable[memoryview]) -> None:
    """`contents` has the bytes of each view."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(_HEADER, msgspec.json.encode(header))
        for number, content in enumerate(contents):
            archive.writestr(f"{number}.bin", content)
    write_whole(path, buffer.getvalue())


def paths_in(given: Path) -> list[Path]:
    """A folder's calls, or the one call. Hidden files, such as macOS adds to a copy, are none."""
    if not given.is_dir():
        return [given]
    if not (paths := sorted(path for path in given.glob(f"*{SUFFIX}") if not path.name.startswith("."))):
        raise ArgumentError(f"the folder {given} has no recorded call; `tconv run --record` makes them")
    return paths


def header_of(path: Path) -> Header:
    """Raises ArgumentError for a file that is torn, or no recorded call."""
    with _opened(path) as archive:
        if archive.getinfo(_HEADER).file_size > _MOST_HEADER_BYTES:
            raise ValueError(f"its header is larger than the limit of {_MOST_HEADER_BYTES >> 20} MiB")
        stamp = msgspec.json.decode(text := archive.read(_HEADER), type=_Stamp)
        if (stamp.format, stamp.version) != (FORMAT, VERSION):
            raise ValueError(
                f"it is version {stamp.version} of {stamp.format!r:.40}, "
                f"and this tconv reads version {VERSION} of {FORMAT!r}"
            )
        header = msgspec.json.decode(text, type=Header)
        for number, view in enumerate(header.views):
            member = archive.getinfo(f"{number}.bin")
            if member.file_size != view.bytes or view.memory >= len(header.memories):
                raise ValueError(f"its tensor {number} is not as its header says")
        return header


def void_inputs_in(path: Path) -> tuple[str, ...] | None:
    """None unless the file is a recorded call."""
    with contextlib.suppress(ArgumentError):
        return header_of(path).void_inputs
    return None


def contents_of(path: Path, header: Header) -> Iterator[bytearray]:
    with _opened(path) as archive:
        for number in range(len(header.views)):
            yield bytearray(archive.read(f"{number}.bin"))


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        if not path.is_file():  # Reading a pipe would block.
            raise ValueError("it is not a plain file")
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (OSError, EOFError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile) as error:
        cause = error.args[0] if isinstance(error, KeyError) else error
        raise ArgumentError(f"{path} is torn, or no recorded call: {cause}") from None
