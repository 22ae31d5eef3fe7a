"""Faults that still stand. Each test states the right behaviour, and loses its mark with the fix."""

import json
import stat

import pytest
import torch

import tconv
from tests import commands


def known_fault(reason):
    return pytest.mark.xfail(strict=True, raises=AssertionError, reason=reason)


@pytest.fixture
def raced(fake_gpu, launched):
    """A converted layer without a bias, and an input on which its kernel has won and is in the cache."""
    layer = torch.nn.Conv2d(8, 8, 3, padding=1, groups=8, bias=False).eval().requires_grad_(False)
    tconv.convert(layer)
    layer(x := torch.randn(2, 8, 6, 6))
    assert set(launched.kinds) == {"fprop"}
    return layer, x


@known_fault("folding a norm adds a bias, the exported entry has none, and torch serves without a word")
def test_a_deployed_layer_keeps_its_kernel_when_a_norm_is_folded_in(raced, launched, tmp_path):
    layer, x = raced
    commands.tconv("cache", "export", exported := tmp_path / "tuned.json")
    norm = torch.nn.BatchNorm2d(8).eval()
    norm.running_mean.normal_()
    folded = torch.nn.utils.fuse_conv_bn_eval(layer, norm)
    with tconv.options(cache=exported), torch.no_grad():
        launched.clear()
        expected = norm(layer(x))
        assert set(launched.kinds) == {"fprop"}
        launched.clear()
        torch.testing.assert_close(folded(x), expected)
    assert set(launched.kinds) == {"fprop"}, "torch served the folded layer"


@known_fault("an export replaces a symbolic link with a file, and leaves the link's target stale")
def test_an_export_writes_through_a_link(raced, tmp_path):
    real, link = tmp_path / "real.json", tmp_path / "link.json"
    real.touch()
    link.symlink_to(real)
    commands.tconv("cache", "export", link)
    assert link.is_symlink()
    assert len(json.loads(real.read_text())["entries"]) == 1


@known_fault("an export gives the file that it replaces a new file's permissions")
@pytest.mark.parametrize("name", ["real.json", "link.json"])
def test_an_export_keeps_the_files_permissions(name, raced, tmp_path):
    commands.tconv("cache", "export", real := tmp_path / "real.json")
    (tmp_path / "link.json").symlink_to(real)
    # No umask gives a new file this mode.
    real.chmod(0o700)
    commands.tconv("cache", "export", path := tmp_path / name)
    assert stat.S_IMODE(path.stat().st_mode) == 0o700


@known_fault("a second --only silently takes the place of the first")
def test_only_may_be_given_twice(fake_gpu, tmp_path):
    fake_gpu.skip_the_interpreter()
    layer = {"input": [2, 4, 9], "weight": [4, 1, 3], "groups": 4, "passes": "forward"}
    layers = tmp_path / "layers.json"
    layers.write_text(json.dumps([layer | {"name": name} for name in ("stem", "block", "head")]))
    rows = commands.rows("tune", layers, "--trials", 1, "--only", "st*", "--only", "he*")
    assert [row["name"] for row in rows] == ["stem", "head"]
