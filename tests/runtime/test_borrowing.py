"""A deployed file serves the layers that are like its own, and says what it lacks."""

import json
import logging
import threading
import warnings

import pytest
import torch

import tconv
from tconv.hardware.device import target
from tconv.hardware.gpu import Timing
from tconv.tuning import waiting
from tests import commands
from tests.runtime.support import restart

pytestmark = pytest.mark.filterwarnings("error:tconv")


def layer(size=16, bias=True, activation=None, channels=8, batch=2):
    x, w, b = torch.randn(batch, channels, size, size), torch.randn(channels, 1, 3, 3), torch.randn(channels)
    operands = (x, w, b if bias else None, 1, 1, 1, channels)
    expected = torch.nn.functional.conv2d(*operands)
    torch.testing.assert_close(
        tconv.conv2d(*operands, activation=activation), expected.relu() if activation else expected
    )


@pytest.fixture
def deploy(fake_gpu, tmp_path):
    fake_gpu.skip_the_interpreter()

    def deploy(**arguments):
        layer(**arguments)
        commands.tconv("cache", "export", file := tmp_path / "tuned.json")
        tconv.configure(cache=file)
        fake_gpu.timed.clear()
        return file

    return deploy


def serves(launched, **arguments):
    launched.clear()
    layer(**arguments)
    return bool(launched)


@pytest.mark.parametrize("change", [{"bias": False}, {"activation": "relu"}, {"size": 18}, {"size": 7}])
def test_an_entry_is_borrowed_across_bias_activation_and_resolution(change, deploy, launched, fake_gpu):
    deploy()
    with tconv.options(on_miss="error"), pytest.raises(RuntimeError, match="has no entry"):
        layer(**change)
    with tconv.options(strict=True):
        assert serves(launched, **change)
    assert not fake_gpu.timed


def test_and_on_another_card_of_the_architecture(deploy, launched, fake_gpu):
    deploy()
    fake_gpu.info = fake_gpu.info._replace(name="Its sibling", sms=114)
    restart()
    assert serves(launched)


def test_the_first_layer_that_it_lacks_gets_the_only_warning(deploy, launched):
    file = deploy()
    with pytest.warns(UserWarning) as caught:
        assert not serves(launched, channels=4) and not serves(launched, channels=6)
    (warning,) = caught
    reason = str(warning.message).partition(f"{file} has ")[2].partition(". This")[0]
    assert reason.startswith("no entry for this GPU, Fake GPU (sm_90); the nearest is fprop float32")
    assert reason.endswith("which has groups 8 (here 4), x_channels 8 (here 4), y_channels 8 (here 4)")
    model = tconv.nn.Conv2d(4, 4, 3, padding=1, groups=4).requires_grad_(False)
    assert tconv.explain(model, torch.randn(2, 4, 16, 16)).rows[0].reason == reason
    with tconv.options(strict=True), pytest.raises(RuntimeError, match="strict is set") as error:
        layer(channels=4)
    assert str(error.value).endswith(reason)


@pytest.mark.parametrize("strict", [False, True])
def test_torch_compile_hides_neither_the_warning_nor_the_error(strict, deploy):
    deploy()
    tconv.configure(strict=strict)
    model = torch.compile(tconv.nn.Conv2d(4, 4, 3, groups=4).requires_grad_(False), backend="aot_eager")
    with (
        pytest.raises(RuntimeError, match="strict") if strict else pytest.warns(UserWarning, match="no entry")
    ):
        model(torch.randn(2, 4, 16, 16))


def test_a_saving_must_hold_at_the_smaller_size(deploy, launched, fake_gpu):
    fake_gpu.torch_time = Timing(200.0, 1.0)
    deploy(size=33)
    assert serves(launched, size=16)
    with pytest.warns(UserWarning, match=r"plane 64x64 \(here 16x16\).*its saving may not hold"):
        assert not serves(launched, size=14, bias=False)
    with tconv.options(objective="device"):
        assert serves(launched, size=14, bias=False)


def test_a_saving_loses_what_torch_spent_on_a_bias_and_an_activation(deploy, launched, monkeypatch):
    deploy(activation="relu")
    # Each of the two passes over y now takes half of the saving.
    rate = 2 * (2 * 8 * 16 * 16 * 4) / 450
    monkeypatch.setattr(
        "tconv.ops.conv.task.rates", lambda device: tconv.hardware.device.Rates(rate, 1, 1, 1, 1)
    )
    assert serves(launched)
    with pytest.warns(UserWarning, match="may not hold"):
        assert not serves(launched, bias=False)


def test_where_torch_has_won_it_serves_without_a_word_even_under_strict(deploy, launched, fake_gpu):
    fake_gpu.torch_time = Timing(50.0, 1.0)
    deploy()
    tconv.configure(strict=True)
    assert not serves(launched) and not serves(launched, size=18)


def test_a_loss_says_nothing_of_a_much_larger_call(deploy, launched, fake_gpu):
    fake_gpu.torch_time = Timing(50.0, 1.0)
    deploy(size=4)
    with pytest.warns(UserWarning, match="its loss may not hold"):
        assert not serves(launched)


def test_nor_does_it_hide_a_more_distant_win(deploy, launched, fake_gpu):
    fake_gpu.torch_time = Timing(50.0, 1.0)
    layer(size=4)
    fake_gpu.torch_time = Timing(10_000.0, 1.0)
    deploy(size=32)
    assert serves(launched, size=8)


@pytest.mark.parametrize("sizes", [(16, 9), (9, 16)])
def test_the_sizes_of_one_bucket_borrow_each_for_itself(sizes, deploy, launched, fake_gpu):
    fake_gpu.torch_time = Timing(130.0, 1.0)
    deploy(bias=False)
    with pytest.warns(UserWarning, match="may not hold"):
        assert {size: serves(launched, size=size) for size in sizes} == {16: True, 9: False}


def test_a_plan_for_a_target_shows_what_a_deployed_file_lacks(deploy):
    deploy()
    model = torch.nn.Sequential(*(tconv.nn.Conv2d(8, 8, size, padding=1, groups=8) for size in (3, 5)))
    with torch.no_grad():
        here, elsewhere = (
            tconv.explain(model, torch.randn(2, 8, 16, 16), target=own) for own in ("sm_90", "sm_80")
        )
    assert [row.is_ours for row in (*here.rows, *elsewhere.rows)] == [True, False, False, False]
    assert "no entry" in here.rows[1].reason and "race" not in str(here)


def test_a_borrowed_kernel_is_checked_before_it_serves(deploy, launched, fake_gpu):
    deploy()
    fake_gpu.skip_the_interpreter(lambda plan, result: result.add_(1))
    restart()
    with pytest.warns(UserWarning, match="fails its check"):
        assert not serves(launched, size=18)
    with tconv.options(strict=True), pytest.raises(RuntimeError, match=r"strict is set.*fails its check"):
        layer(size=18)


def test_entries_of_format_1_are_borrowed_only_for_as_much_work(deploy, launched):
    document = json.loads((file := deploy()).read_text())
    for name in ("arch", "sms", "cells", "clock", "noise_us", "default_us", "subject"):
        del document["entries"][0][name]
    file.write_text(json.dumps(document | {"version": 1}))
    restart()
    assert serves(launched, size=18, bias=False)
    with pytest.warns(UserWarning, match="may not hold"):
        assert not serves(launched, size=8)


def test_a_slow_first_call_says_once_what_it_waits_for(fake_gpu, monkeypatch, caplog):
    monkeypatch.setattr(waiting, "_PATIENCE_SECONDS", 0)
    monkeypatch.setattr(waiting, "_is_explained", threading.Event())
    fake_gpu.skip_the_interpreter(lambda plan, result: waiting._is_explained.wait(10))
    with caplog.at_level(logging.INFO, "tconv"):
        layer(), layer(channels=4)
    said = [(own.levelname, own.getMessage()) for own in caplog.records if "to race them" in own.getMessage()]
    assert [level for level, _ in said] == ["INFO", "WARNING", "INFO"]
    assert said[1][1].startswith("tconv is compiling kernels for fprop float32") and "warm_up" in said[1][1]


@pytest.mark.slow
def test_a_timm_model_is_tuned_shipped_folded_and_resized(fake_gpu, launched, tmp_path):
    timm = pytest.importorskip("timm")
    fake_gpu.skip_the_interpreter(in_calls_too=False)
    model = timm.create_model("fastvit_t8", num_classes=5).eval().requires_grad_(False)
    model.stages = model.stages[:1]
    model.final_conv = model.head = torch.nn.Identity()
    tconv.convert(model)
    tconv.warm_up(model, torch.randn(1, 3, 64, 64))
    commands.tconv("cache", "export", file := tmp_path / "tuned.json")

    folded, x = timm.utils.reparameterize_model(model), torch.randn(1, 3, 72, 72)
    tconv.convert(folded.requires_grad_(False))
    with tconv.options(backend="torch"):
        expected = model(x)
    tconv.configure(cache=file)
    fake_gpu.timed.clear()
    report = tconv.explain(folded, x)
    assert len(report.rows) > 4 and all(row.is_ours and "borrowed" in row.reason for row in report.rows)
    launched.clear()
    torch.testing.assert_close(folded(x), expected, rtol=1e-4, atol=1e-4)
    assert (len(launched), fake_gpu.timed) == (len(report.rows), [])

    fake_gpu.info = target("sm_80")._replace(name="Older GPU")
    restart()
    launched.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.testing.assert_close(folded(x), expected, rtol=1e-4, atol=1e-4)
    (warning,) = caught
    assert "Older GPU (sm_80)" in str(warning.message) and "the GPU Fake GPU (sm_90)" in str(warning.message)
    assert not launched
