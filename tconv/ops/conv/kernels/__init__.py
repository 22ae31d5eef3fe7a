"""The convolutions' families. Importing this package imports Triton.

Rules for a default config:
- Neighbouring threads access neighbouring bytes. A load in a loop never touches a cache line for each thread.
- Copy an operand once, rather than gather it again for every tap.
- Never give a tile of 2-byte loads the shape of a tile with vector accesses. Triton lays both out alike,
  which scatters the loads.

Triton's interpreter and its compiler accept different programs, so test with `--device sm_90` too:
- In a `static_range`, write index expressions inline. One that is assigned to a name becomes a tensor.
- A tuple defined before a `range` loop is carried through the loop, and must keep its length.
- Convert bfloat16 to float32 before any arithmetic, which the interpreter otherwise refuses.
- The compiler loads vectors only where it can prove alignment. Declare that with a `Dynamic`'s
  `multiple_of`, or with `in_runs`. The interpreter checks both, even in masked lanes.
- In a loop, a loaded tile that feeds a dot of 64 rows or more must feed nothing else, unless the loop
  reads that dot's result. Any other use is a data race on sm_90, which the interpreter cannot show.
- Never divide by a value that may be 0, even in a loop that would then not run. Pipelining moves the
  division before the loop, and the compiler then drops the code that made the value 0.
- Compile time grows with a kernel's accesses times its length, so keep heavily unrolled configs out.

`Indexer` builds strides and divisors, in 64 bits where needed. Give a launch `spec.read_only()` for a tensor
that an earlier launch wrote, so that the interpreter and ptxrun refuse a store to it.
"""

from tconv.launch.family import Family
from tconv.ops.conv.kernels import activation_gradient
from tconv.ops.conv.kernels.depthwise import banded, banded_wgrad, line, loop, plane, slide, tile
from tconv.ops.conv.kernels.depthwise import wgrad as depthwise_wgrad
from tconv.ops.conv.kernels.gemm import gather_family, wgrad_family
from tconv.ops.conv.kernels.narrow import stream
from tconv.ops.conv.kernels.narrow import wgrad as narrow_wgrad

FAMILIES: tuple[Family, ...] = (
    activation_gradient.FAMILY,
    plane.FAMILY,
    banded.FAMILY,
    banded_wgrad.FAMILY,
    line.FAMILY,
    line.WGRAD_FAMILY,
    slide.FAMILY,
    tile.FAMILY,
    loop.FAMILY,
    depthwise_wgrad.FAMILY,
    stream.FAMILY,
    narrow_wgrad.FAMILY,
    gather_family.FAMILY,
    wgrad_family.FAMILY,
)
"""Most specialised first. The last two take every convolution between them."""
