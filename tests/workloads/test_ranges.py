"""How a range of sizes is read, what it means for each layer, and that its samples miss nothing."""

import itertools
import json
import random

import pytest
import torch

from tconv import ops, settings
from tconv.cache.store import Store
from tconv.errors import ArgumentError
from tconv.hardware.device import target
from tconv.launch import triton_api
from tconv.launch.layout import Layout
from tconv.runtime.select import select
from tconv.tuning.entries import entry_for
from tconv.workloads import compiling, ranges, scaling, varying, workload
from tconv.workloads.ranges import LENGTH, SIZE, Box

CARD = target("sm_90")._replace(name="A card")


@pytest.mark.parametrize(
    ("texts", "least", "most"),
    [
        (["32:64", "32-64", "32..64", "32...64", " 32 : 64 ", "32 to 64", "32\u201364"], (32,), (64,)),
        (["224", "224:224"], (224,), (224,)),
        (["32x48:64x96", "32X48-64X96", "32\u00d748..64*96", "32:64x48:96"], (32, 48), (64, 96)),
        (["32:64x96"], (32, 32), (64, 96)),
        (["32x48:96"], (32, 48), (96, 96)),
        (["4x32x32:8x64x64"], (4, 32, 32), (8, 64, 64)),
    ],
)
def test_a_range_is_read_as_people_write_it(texts, least, most):
    assert {ranges.parse(SIZE, text).box for text in texts} == {Box(least, most)}


@pytest.mark.parametrize(
    ("option", "text", "message"),
    [
        *((SIZE, text, "must be MIN:MAX") for text in ("", "big", "32:", ":64", "-5", "1.5:3", "1k:4k")),
        (SIZE, "32:64:8", "must be MIN:MAX"),
        (SIZE, "9" * 5000, "must be MIN:MAX"),
        (SIZE, "32,64", "repeat the option"),
        (SIZE, "64:32", "did you mean 32:64"),
        (SIZE, "0:32", "start at 1"),
        (SIZE, "8x8:8x8x8", "2 axes at one end and 3"),
        (SIZE, "1:100000", "limit of 8192"),
        (LENGTH, "1:99999999999", "limit of 16777216"),
        (LENGTH, "32x32", "did you mean --size"),
    ],
    ids=lambda value: value[:20],
)
def test_anything_else_is_refused(option, text, message):
    with pytest.raises(ArgumentError, match=message):
        ranges.parse(option, text)


def halved_up(size):
    return -(-size // 2)


MODELS = {
    "padded": [halved_up] * 5,
    "pooled": [lambda size: size // 2] * 4,
    "unpadded": [lambda size: size - 2, lambda size: (size - 3) // 2 + 1] * 3,
    "down and up": [lambda size: size // 2] * 3 + [lambda size: size * 2] * 3,
    "decoder": [lambda size: size * 2, lambda size: size * 3],
    "stride 5": [lambda size: (size - 10) // 5 + 1, halved_up],
}


@pytest.mark.parametrize("recorded", [160, 199, 224, 225, 257])
@pytest.mark.parametrize("model", MODELS)
def test_each_layers_range_holds_every_size_that_the_models_gives_it(model, recorded):
    def sizes(size):
        return [(cells,) for cells in itertools.accumulate(MODELS[model], lambda n, f: f(n), initial=size)]

    boxes = scaling.scaled(Box((150,), (330,)), (recorded,), sizes(recorded))
    assert all(box.holds(size) for n in range(150, 331) for box, size in zip(boxes, sizes(n), strict=True))
    assert boxes[0] == Box((150,), (330,))


def test_exact_halves_get_no_margin():
    boxes = scaling.scaled(Box((128, 160), (256, 320)), (224, 224), [(112, 112), (7, 7)])
    assert boxes == [Box((64, 80), (128, 160)), Box((4, 5), (8, 10))]


VIEWS = {
    "chunk": lambda n, size: torch.empty(n, 16, size).chunk(2, 1)[1],
    "token-major chunk": lambda n, size: torch.empty(n, size, 24)[..., :8].mT,
    "crop": lambda n, size: torch.empty(n, 8, size + 3)[..., :size],
    "channel-major": lambda n, size: torch.empty(16, n, size)[:8].transpose(0, 1),
    "sequence-first": lambda n, size: torch.empty(size, n, 8).permute(1, 2, 0),
    "expanded": lambda n, size: torch.empty(()).expand(n, 8, size),
    "every other": lambda n, size: torch.empty(n, 8, 2 * size, 2 * size)[..., ::2, ::2],
    "cropped image": lambda n, size: torch.empty(n, size + 2, size + 2, 8)[:, 1:-1, 1:-1].movedim(3, 1),
}


@pytest.mark.parametrize("batches", [(2, 2), (2, 5), (1, 3), (1, 1)])
@pytest.mark.parametrize("view", VIEWS)
def test_a_view_keeps_its_kind_at_another_size(view, batches):
    old, new = VIEWS[view](batches[0], 20), VIEWS[view](batches[1], 37)
    assert Layout(old.stride()).resized(old.shape, new.shape).strides == new.stride()


@pytest.fixture
def read(tmp_path):
    def read(*records):
        (path := tmp_path / "layers.json").write_text(json.dumps(records))
        return workload.sources_in([path])

    return read


LINE = {"input": [2, 8, 20], "weight": [8, 1, 4], "groups": 8, "padding": "causal"}
IMAGE = {"input": [2, 8, 20, 20], "weight": [8, 1, 3, 3], "groups": 8, "padding": 1}
CAUSAL = {"op": "causal", "input": [2, 8, 20], "weight": [8, 4]}


def test_every_view_of_a_record_follows_its_size(read):
    strided = LINE | {"stride": 2, "input_strides": [320, 20, 1], "gradient_strides": [104, 13, 1]}
    tensors = {"dy": {"strides": [320, 20, 1]}, "weight": {"strides": [1, 8]}}
    conv, causal = (source.resizers()[0]((30,)) for source in read(strided, CAUSAL | {"tensors": tensors}))
    assert (conv.input.strides, conv.gradient.strides) == ((480, 30, 1), (144, 18, 1))
    assert [causal.problem("backward").tensor(name).strides for name in tensors] == [(480, 30, 1), (1, 8)]


def tuned_passes(sources, option, text):
    chosen, _ = varying.over(sources, [ranges.parse(option, text)], None)
    return chosen, [row for each in chosen for row in each.passes_to_tune()]


def test_there_is_one_search_for_each_key_at_a_size_of_the_commonest_kind(read):
    _, passes = tuned_passes(read(IMAGE | {"passes": "forward"}), SIZE, "20:64")
    assert [layer.input_shape[2:] for layer, _ in passes] == [(31, 31), (31, 63), (63, 31), (63, 63)]


def test_an_uneven_recorded_padding_is_also_read_as_same(read):
    record = LINE | {"weight": [8, 1, 3], "stride": 2, "padding": [[0, 1]], "passes": "forward"}
    _, passes = tuned_passes(read(record), LENGTH, "20:30")
    assert {layer.spec.geometry.padding for layer, _ in passes} == {(0,), (1,)}


def test_height_and_width_leave_a_depth_and_a_length_leaves_decoding(read):
    volume = IMAGE | {"input": [2, 8, 5, 20, 20], "weight": [8, 1, 3, 3, 3], "passes": "forward"}
    assert [row[0].input_shape for row in tuned_passes(read(volume), SIZE, "9x30")[1]] == [(2, 8, 5, 9, 30)]
    step = CAUSAL | {"op": "causal_update", "input": [2, 8, 1]}
    _, passes = tuned_passes(read(step, CAUSAL), LENGTH, "99")
    assert [layer.input_shape[2] for layer, _ in passes] == [1, 99, 99]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


LAYERS = {
    "causal": (CAUSAL | {"final_states": True}, 1, 150),
    "one pass": (LINE | {"bias": True, "activation": "silu", "passes": ["forward", "backward"]}, 1, 80),
    "cropped view": (LINE | {"input_strides": [184, 23, 1]}, 20, 80),
    "unpadded groups": (LINE | {"weight": [8, 4, 5], "groups": 2, "stride": 2, "padding": 0}, 1, 150),
    "long filter": (LINE | {"weight": [8, 1, 31]}, 10, 150),
    "depthwise": (IMAGE, 14, 20),
    "stride 2": (IMAGE | {"stride": 2, "padding": "same", "bias": True, "activation": "prelu"}, 6, 44),
    "stride 3": (IMAGE | {"stride": 3, "weight": [8, 1, 5, 5]}, 44, 72),
    "large filter": (IMAGE | {"weight": [8, 1, 9, 9], "padding": 4}, 5, 40),
    "transposed": (IMAGE | {"op": "conv_transpose", "weight": [8, 8, 4, 4], "groups": 1, "stride": 2}, 6, 40),
    "fused": (IMAGE | {"norm_before": "relu", "norm_after": "batch", "layout": "channels_last"}, 13, 20),
}


@pytest.mark.parametrize("name", [name if at < 6 else slow(name) for at, name in enumerate(LAYERS)])
def test_the_samples_meet_every_race_and_binary_of_every_size(name, read, cache):
    """Each key has a winner of its own, with a saving that the smaller sizes of the key lose."""
    record, least, most = LAYERS[name]
    (source,), draw = read(record), random.Random(0)
    (chosen,), passes = tuned_passes([source], LENGTH if len(source.size) == 1 else SIZE, f"{least}:{most}")
    for layer, pass_name in passes:
        task = ops.task_of(layer.problem(pass_name))
        family = draw.choice(task.families)
        winner = draw.choice([candidate for candidate in task.candidates(CARD) if candidate.family is family])
        entry = entry_for(task, CARD, "measured", winner, 1)
        Store(cache).write(entry._replace(triton_us=10.0, torch_us=draw.choice([13.0, 1000.0])))
    options = settings.current()._replace(objective="device")
    prepared = list(compiling.prepared(chosen, CARD, options))
    compiled = {binary for one in prepared for binary in triton_api.binaries(one.launches)}
    assert compiled and not any(one.is_unsettled for one in prepared)
    sizes = itertools.product(range(least, most + 1), repeat=len(source.size))
    for layer in filter(None, map(source.resizers()[0], sizes)):
        for pass_name in layer.passes:
            decision = select(ops.op_of(problem := layer.problem(pass_name)), problem, CARD, options)
            unraced = select(ops.op_of(problem), problem, CARD, options, compete=name != "fused")
            launches = compiling.launches_of(layer, pass_name, [*filter(None, [unraced.candidate])], CARD)
            assert not decision.to_race, (layer.input_shape, pass_name)
            assert compiled.issuperset(triton_api.binaries(launches)), (layer.input_shape, pass_name)


def binaries_of(record, sizes):
    layers = [workload.parse_layer(record | {"input": [2, 32, size]}) for size in sizes]
    winner = ops.task_of(layers[0].problem("forward")).default(CARD)
    return {ops.task_of(layer.problem("forward")).binaries(winner, CARD) for layer in layers}


@pytest.mark.parametrize(
    "record",
    [CAUSAL | {"weight": [32, 4]}, {"weight": [64, 16, 5], "groups": 2, "padding": 2}],
    ids=["causal", "gemm"],
)
def test_runs_of_two_cells_have_no_binary_of_their_own(record):
    assert len(binaries_of(record, [257, 258])) == 1
    assert len(binaries_of(record, range(512, 256, -1))) == 3
