"""A traced graph is found again on disk, unless something that shaped it has changed."""

import shutil

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

import tconv
from tconv import memos
from tconv.compiler import identity
from tests.dispatch.support import plant_losses
from tests.fused.support import images

pytestmark = [pytest.mark.cuda, pytest.mark.long, pytest.mark.usefixtures("simulator")]


@pytest.fixture
def start(tmp_path, monkeypatch, launched):
    """Compiles a model as a new process would. Says whether the graph was on disk, and which passes ran."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))

    @torch.no_grad()
    def run(model):
        torch.compiler.reset()
        counters.clear()
        memos.forget()
        monkeypatch.setattr(identity, "_caches", [])
        compiled = torch.compile(model, backend="tconv", options={"compile_threads": 1})
        compiled(x := images(2, 4, 5, 6, device="cuda", dtype=torch.float32))
        launched.clear()
        torch.testing.assert_close(compiled(x), model(x))
        return bool(counters["aot_autograd"]["autograd_cache_hit"]), launched.kinds

    return run


@pytest.mark.oldest
def test_a_graph_outlives_a_move_of_the_cache_and_not_a_change_of_tconv(start, cache, tmp_path, monkeypatch):
    model = nn.Sequential(nn.Conv2d(4, 4, 3, groups=4), nn.BatchNorm2d(4)).cuda().eval()
    assert start(model) == (False, ["fused_forward"])
    tconv.configure(cache=shutil.move(cache, tmp_path / "elsewhere"), on_miss=None)
    assert start(model) == (True, ["fused_forward"])
    assert not cache.exists()
    monkeypatch.setattr(identity, "_source_digest", lambda: "another")
    assert start(model) == (False, ["fused_forward"])


def test_a_graph_does_not_outlive_the_entries_that_left_its_layer_to_torch(start, tmp_path, monkeypatch):
    model = nn.Conv2d(4, 4, 3, groups=4).to("cuda", memory_format=torch.channels_last)
    with monkeypatch.context() as patch:
        plant_losses(patch)
        assert [start(model) for _ in range(3)] == [(False, []), (False, []), (True, [])]
    tconv.configure(cache=tmp_path / "retuned")
    assert start(model)[1] == ["fprop"]
