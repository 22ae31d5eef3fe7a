from concurrent.futures import ThreadPoolExecutor

import pytest

import tconv
from tconv.settings import current


def test_a_block_overrides_the_process_which_overrides_the_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("TCONV_BACKEND", "torch")
    monkeypatch.setenv("TCONV_ON_MISS", "error")
    monkeypatch.setenv("TCONV_CACHE", str(tmp_path))
    tconv.configure(on_miss="tune")
    with tconv.options(backend="triton"), tconv.options(cache=tmp_path / "inner"):
        assert current() == ("triton", "tune", str(tmp_path / "inner"), "auto", False)
        assert ThreadPoolExecutor().submit(current).result() == (
            "torch",
            "tune",
            str(tmp_path),
            "auto",
            False,
        )
    assert current() == ("torch", "tune", str(tmp_path), "auto", False)


def test_defaults(cache):
    assert current() == ("auto", None, str(cache), "auto", False)


def test_a_bad_value_is_refused_and_changes_nothing():
    with pytest.raises(ValueError, match="on_miss must be one of race, tune, torch, error, not 'skip'"):
        tconv.configure(backend="triton", on_miss="skip")
    assert current().backend == "auto"


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("TCONV_BACKEND", "cuda")
    with pytest.raises(ValueError, match="TCONV_BACKEND must be one of"):
        current()


def test_strict_is_a_switch_that_a_block_can_turn_off(monkeypatch):
    monkeypatch.setenv("TCONV_STRICT", "maybe")
    with pytest.raises(ValueError, match="TCONV_STRICT must be 1 or 0, not 'maybe'"):
        tconv.settings.current()
    monkeypatch.setenv("TCONV_STRICT", "True")
    with tconv.options(strict=False):
        assert tconv.settings.current().strict is False
    assert tconv.settings.current().strict is True
    with pytest.raises(ValueError, match="strict must be True or False"):
        tconv.configure(strict="no")
