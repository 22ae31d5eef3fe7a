"""The public functions pass a request's fields by position, so that a warm call need not build it."""

import inspect

import pytest
import torch

import tconv
from tconv import functional, nn


def requests_of(module, monkeypatch):
    seen = []
    monkeypatch.setattr(module, "call", lambda form, fields, *tensors: seen.append(form(*fields)._asdict()))
    return seen


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("kind", ["conv", "conv_transpose"])
def test_each_argument_of_a_function_lands_in_the_field_of_its_name(kind, rank, monkeypatch):
    function, seen = getattr(tconv, f"{kind}{rank}d"), requests_of(functional, monkeypatch)
    names = list(inspect.signature(function).parameters)
    function(**{name: name for name in names})
    fields = set(names) - {"input", "weight", "bias", "slope"}
    assert seen == [{"rank": rank} | {name: name for name in fields}]


def test_each_attribute_of_a_layer_lands_in_the_field_of_its_name(monkeypatch):
    seen = requests_of(nn, monkeypatch)
    shared = {"stride": (3,), "padding": (4,), "dilation": (5,), "groups": 2, "activation": "relu"}
    nn.Conv1d(2, 2, 3, **shared)(torch.ones(1, 2, 20))
    nn.ConvTranspose1d(2, 2, 3, output_padding=1, **shared)(torch.ones(1, 2, 20))
    shared |= {"rank": 1, "keep_layout": False}
    assert seen == [shared | {"rounding": "floor"}, shared | {"output_padding": (1,), "output_size": None}]
