"""One small layer, and the means to look at and change its cache."""

import json

import torch

from tconv import memos
from tconv.cache.store import Store
from tests.kernels.contract import problems
from tests.oracle import Case

CASE = Case((4, 4, 12), (4, 1, 3), padding=1, groups=4, layout="contiguous")


FORWARD = problems(CASE)[0]._replace(tf32=False)


def forward(batch=4, length=12):
    x, w, bias = (tensor.detach() for tensor in CASE.tensors("cpu"))
    x = x.new_ones(batch, 4, length)
    torch.testing.assert_close(CASE.run(x, w, bias), CASE.reference(x, w, bias))


def restart():
    """Forgets what a new process would not know."""
    memos.forget()


def stored(cache):
    return Store(cache).entries()


def rewrite(cache, **changes):
    for path in cache.rglob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    restart()
