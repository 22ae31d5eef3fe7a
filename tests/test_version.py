import pytest

from tconv.version import is_older


@pytest.mark.parametrize("version", ["2.9.1+cu128", "2.10.0.dev20260101+cu130", "1.13"])
def test_an_earlier_release_is_older(version):
    assert is_older(version, "2.11")


@pytest.mark.parametrize("version", ["2.11", "2.11.0a0+eb65b36914.nv26.02", "2.11.0.dev1", "3.0", "unknown"])
def test_a_nightly_build_and_an_unknown_version_are_not_older(version):
    assert not is_older(version, "2.11")
