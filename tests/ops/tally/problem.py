"""A toy operator that adds x to a total in place, and gives the total's square and x's signs."""

import math
from typing import NamedTuple

import torch

from tconv.cache.key import register
from tconv.launch.layout import Layout
from tconv.launch.tensors import TensorSpec


class Tally(NamedTuple):
    length: int
    features: frozenset = frozenset()

    kind = "tally"
    dot_type = None
    least_bytes = property(lambda problem: 16 * problem.length)
    multiply_adds = property(lambda problem: problem.length)

    @property
    def tensors(self):
        x = TensorSpec("x", "read", torch.float16, (self.length,))
        return (
            x,
            x._replace(name="total", access="update", dtype=torch.float32, layout=Layout((1,))),
            x._replace(name="square", access="write"),
            x._replace(name="signs", access="write", dtype=torch.int32),
        )


class Identity(NamedTuple):
    dtype: str


class Bucket(NamedTuple):
    length: int


class TallyKey(NamedTuple):
    identity: Identity
    bucket: Bucket

    kind = label = layer_name = "tally"
    pass_name = "forward"
    form = layouts = ()
    sizes = property(lambda key: key.bucket)
    details = brief = property(lambda key: f"length<={key.bucket.length}")

    @classmethod
    def of(cls, problem):
        return cls(Identity("float16"), Bucket(1 << (problem.length - 1).bit_length()))

    def distance(self, other):
        return abs(math.log2(self.bucket.length / other.bucket.length))

    def unlikeness(self, other):
        return self.distance(other) if isinstance(other, TallyKey) else math.inf


register("tally", TallyKey)
