"""What a kernel does is read from its IR, however its source spells it."""

import types

import pytest
import torch
import triton
import triton.language as tl
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature
from triton.tools.tensor_descriptor import TensorDescriptor

from tconv.launch.triton_api import language, ttir
from tconv.ops.user_kernel.effects import Effects

pytestmark = pytest.mark.oldest

TARGET = GPUTarget("cuda", 90, 32)


def lowered(function, arguments, keywords):
    """Stands for a binary. It is compiled only as far as Triton's IR, which is quick and needs no GPU."""
    backend, keywords = make_backend(TARGET), keywords | {"enable_fp_fusion": True}
    bound = create_function_from_signature(function.signature, function.params, backend)(
        *arguments, **keywords
    )
    options, *specialization = function._pack_args(backend, keywords, *bound)
    source, context, stages = ASTSource(function, *specialization), ir.context(), {}
    ir.load_dialects(context)
    backend.load_dialects(context)
    backend.add_stages(stages, options, source.language)
    with language.compiling():
        codegen = backend.get_codegen_implementation(options)
        module = source.make_ir(TARGET, options, codegen, backend.get_module_map(), context)
    return types.SimpleNamespace(asm={"ttir": str(stages["ttir"](module, {}))}, src=source)


@triton.jit(noinline=True)
def put(target, value):
    tl.store(target, value)


@triton.jit
def ways(a, b, c, index, n, WAY: tl.constexpr):
    at = tl.arange(0, 16)
    square = at[:, None] * 16 + at
    if WAY == "plain":
        tl.store(b + at, tl.load(a + at))
    elif WAY == "gather":
        tl.store(b + at, tl.load(a + tl.load(index + at)))
    elif WAY == "either":
        target = b if n > 3 else c
        tl.store(target + at, tl.load(a + at))
    elif WAY == "loop":
        source, target = a + at, b + at
        for _ in range(n):
            tl.store(target, tl.load(source))
            source, target = source + 16, target + 16
    elif WAY == "swap":
        source, target = a, b
        while n > 0:
            tl.store(target, tl.load(source))
            source, target, n = target, source, n - 1
    elif WAY == "call":
        put(b, tl.load(a))
    elif WAY == "branch":
        if tl.load(a) > 0:
            tl.store(b, tl.load(c))
    elif WAY == "descriptor":
        tl.make_tensor_descriptor(b, [16, 16], [16, 1], [16, 16]).store([0, 0], tl.load(a + square))
    elif WAY == "assembly":
        tl.inline_asm_elementwise("st.global.u32 [$1], 0; mov.u32 $0, 0;", "=r,l", [b], tl.int32, False, 1)
    elif WAY == "ticket":
        tl.store(b + tl.atomic_add(index, 1), tl.load(a))
    elif WAY == "store by address":
        tl.store(tl.load(index).to(tl.pointer_type(tl.float32)), 1.0)
    elif WAY == "load by address":
        tl.store(b, tl.load(tl.load(index).to(tl.pointer_type(tl.float32))))
    elif WAY == "half":
        tl.store(b + at, tl.exp(tl.load(a + at)).to(tl.float16).to(tl.float32))
        tl.store(c + at, tl.load(a + at) * 3)
    elif WAY == "softmax":
        shares = tl.exp(tl.load(a + square))
        tl.store(b + square, shares / tl.sum(shares, 1)[:, None])
    elif WAY == "folds":
        tl.store(b + at, tl.sum(tl.load(a + square), 1) * 2)
        tl.store(c + at, tl.max(tl.load(a + square), 1))
    else:
        tl.store(b + square, tl.dot(tl.load(a + square), tl.load(a + square), input_precision="ieee"))
        tl.store(c + square, tl.dot(tl.load(a + square), tl.load(a + square), input_precision=WAY))


def effects_of(way):
    tensors = {name: torch.zeros(16) for name in "abc"} | {"index": torch.zeros(16, dtype=torch.int64)}
    return Effects.of(ttir.read(lowered(ways, (*tensors.values(), 5, way), {})), tensors)


@pytest.mark.parametrize(
    ("way", "writes", "reads", "steering"),
    [
        ("plain", "b", "a", ""),
        ("gather", "b", "a index", "index"),
        ("either", "b c", "a", ""),
        ("loop", "b", "a", ""),
        ("swap", "a b", "a b", ""),
        ("call", "b", "a", ""),
        ("branch", "b", "a c", "a"),
        ("descriptor", "b", "a", ""),
        ("assembly", "b", "b", ""),
        ("ticket", "b index", "a index", "index"),
        ("load by address", "b", "index", "index"),
    ],
)
def test_which_tensors_are_written_read_and_steer(way, writes, reads, steering):
    effects = effects_of(way)
    found = [" ".join(sorted(names)) for names in (effects.outputs, effects.reads, effects.steering)]
    assert (found, effects.escapes_copies) == ([writes, reads, steering], False)


def test_atomics_and_addresses_are_seen():
    plain, ticket, by_address = map(effects_of, ("plain", "ticket", "store by address"))
    assert (plain.has_atomics, plain.has_addresses, plain.outputs["b"].is_unordered) == (False,) * 3
    assert (ticket.has_atomics, ticket.outputs["index"].is_atomic, ticket.outputs["b"].is_unordered) == (
        True,
    ) * 3
    assert by_address.escapes_copies and effects_of("load by address").has_addresses


@pytest.mark.parametrize(
    ("way", "b", "c"),
    [("half", {"f16", "f32"}, {"f32"}), ("tf32", {"f32"}, {"f32", "tf32"}), ("tf32x3", {"f32"}, {"f32"})],
)
def test_each_output_has_its_own_precision(way, b, c):
    assert [output.roundings for output in effects_of(way).outputs.values()] == [b, c]


def test_a_sum_is_told_from_a_normalization():
    assert [output.folds for output in effects_of("folds").outputs.values()] == [{"sum"}, {"max"}]
    assert not effects_of("softmax").outputs["b"].folds


@triton.jit
def packed(n, absent, pair, tiles, out):
    tl.store(pair[2], tl.load(pair[0]) + pair[1])
    tiles.store([0, 0], tl.load(out + tl.zeros((16, 16), tl.int32)))


def test_tuples_and_descriptors_keep_their_names_among_arguments_that_triton_drops():
    tiles = TensorDescriptor.from_tensor(torch.zeros(16, 16), [16, 16])
    binary = lowered(packed, (1, None, (torch.zeros(1), 7, torch.zeros(1)), tiles, torch.zeros(1)), {})
    effects = Effects.of(ttir.read(binary), ["pair[0]", "pair[2]", "tiles", "out"])
    assert (set(effects.outputs), effects.reads) == ({"pair[2]", "tiles"}, {"pair[0]", "out"})
    assert Effects.of(ttir.read(binary), ["pair[0]", "tiles", "out"]).escapes_copies
