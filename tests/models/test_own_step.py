"""What `explain(model, batch)` and `warm_up(model, batch)` leave as it was, and plans without data."""

import copy
import dataclasses
import threading

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

import tconv
from tconv.launch.layout import Layout
from tconv.models.keeping import copied
from tests.models.support import depthwise, network

tools = pytest.mark.parametrize("tool", [tconv.explain, tconv.warm_up])


@tools
def test_weights_that_a_step_would_move_stay(tool):
    model = nn.Sequential(nn.Embedding(5, 6, max_norm=0.1), depthwise(tconv.nn.Conv1d))
    weight, hooked = model[1].weight, []
    weight.register_hook(lambda gradient: hooked.append(weight.data.sub_(gradient)))
    before, parameters = copy.deepcopy(model.state_dict()), list(model.parameters())
    assert len(tool(model, torch.tensor([[0, 1, 2, 3]])).rows) == 3
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not hooked and [*map(id, model.parameters())] == [*map(id, parameters)]


class Hoarder(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = depthwise(), nn.LazyBatchNorm1d(), None
        self.sparse = nn.Parameter(torch.eye(2).to_sparse())
        self.memo, self.seen, self.steps = {}, [[]], torch.zeros(())

    def forward(self, x):
        self.seen[0].append(x)
        self.steps += 1
        self.head = self.head or nn.Linear(3, 1)
        weight = self.memo.setdefault("weight", self.conv.weight)
        return self.head(self.norm(torch.conv1d(x, weight * 2, groups=4)))


@tools
def test_what_a_model_keeps_outside_its_buffers_stays_too(tool):
    tool(model := Hoarder(), x := torch.randn(2, 4, 5))
    assert (model.memo, model.seen, model.steps, model.norm.num_batches_tracked) == ({}, [[]], 0, 0)
    assert model.head is None and "head.weight" not in model.state_dict()
    model(x).square().sum().backward()
    assert model.conv.weight.grad is not None


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    seen: list


class Greedy(nn.Sequential):
    def forward(self, batch):
        batch.seen.append(1)
        return self[0](batch.x.relu_())


@tools
def test_the_batch_and_the_graph_that_made_it_stay(tool):
    source = torch.randn(1, 4, 5, requires_grad=True)
    batch = Batch(source.sin(), [])
    assert len(tool(Greedy(depthwise()), batch).rows) == 3
    assert torch.equal(batch.x, source.sin()) and batch.seen == [] and source.grad is None
    batch.x.sum().backward()


def test_a_batch_that_has_no_deep_copy_still_keeps_its_tensors():
    class Model(nn.Sequential):
        def forward(self, x, lock):
            return self[0](x.zero_())

    tconv.explain(Model(depthwise()), (x := torch.ones(1, 4, 5), threading.Lock()))
    assert x.all()


@pytest.mark.parametrize(
    "view", [lambda x: x[1:, :, 1::2], lambda x: x.mT, lambda x: x[0, 0].expand(2, 3, 5)]
)
def test_a_batchs_copy_lies_as_it_does(view):
    x = view(torch.randn(2, 3, 5))
    assert torch.equal(copied(x), x) and Layout.of(copied(x)) == Layout.of(x)


@tools
@pytest.mark.oldest
@torch._dynamo.config.patch(recompile_limit=2)
def test_the_real_steps_keep_all_of_dynamos_graphs_and_their_static_sizes(tool):
    torch.compiler.reset()
    graphs = []
    model = torch.compile(
        nn.Sequential(depthwise()), backend=lambda graph, inputs: graphs.append(inputs) or graph
    )
    for length in (5, 6, 7):
        tool(model, torch.randn(1, 4, length))
    for length in (7, 8):
        model(torch.randn(1, 4, length))
    with torch.no_grad():
        model(torch.randn(1, 4, 8))
    assert len(graphs) == 5
    assert not any(isinstance(size, torch.SymInt) for inputs in graphs for size in inputs)


@tools
@pytest.mark.parametrize("arguments", [(nn.Identity(),), (None, torch.ones(1))])
def test_a_model_needs_a_batch(tool, arguments):
    with pytest.raises(TypeError, match="takes a model and a batch, or neither"):
        tool(*arguments)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("without_data", [lambda: torch.device("meta"), FakeTensorMode])
@pytest.mark.parametrize("reach", [id, tconv.convert])
def test_a_plan_needs_no_data(reach, without_data, layout):
    def planned():
        reach(model := nn.Sequential(*network()[:2], nn.BatchNorm2d(4), *network()[2:]))
        model[0].weight = nn.Parameter(model[0].weight.contiguous(memory_format=layout))
        x = torch.randn(2, 3, 8, 8).contiguous(memory_format=layout)
        return tconv.explain(model, x, target="sm_90").rows

    expected = planned()
    with without_data():
        assert planned() == expected
    assert [row.is_ours for row in expected] == [reach is not id] * 9


@pytest.mark.long
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("backend", ["inductor", "tconv"])
def test_a_compiled_model_on_the_meta_device_is_planned(backend, in_place):
    torch.compiler.reset()
    with torch.device("meta"):
        tconv.convert(model := nn.Sequential(nn.Conv2d(4, 4, 3, groups=4), nn.BatchNorm2d(4)))
        model = (
            (model.compile(backend=backend) or model) if in_place else torch.compile(model, backend=backend)
        )
        rows = tconv.explain(model, torch.randn(2, 4, 8, 8), target="sm_90").rows
    assert next(row.pass_ for row in rows if row.is_ours) == (
        "fused_forward" if backend == "tconv" else "forward"
    )
