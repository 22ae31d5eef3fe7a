"""A deployed file serves the layers that are like its own, and says what it lacks."""

import json
import warnings

import pytest
import torch

import tconv
from tconv.errors import CacheMissError
from tconv.hardware.device import Rates
from tconv.ops import op_of, task_of
from tconv.runtime.select import select
from tconv.settings import current
from tconv.workloads.workload import parse_layer
from tests import commands
from tests.kernels.contract import problems
from tests.oracle import Case
from tests.rigged import after_each_plan
from tests.runtime.support import (
    CARD,
    OTHER,
    SIMULATED,
    decide,
    deploy,
    forward,
    measured,
    restart,
    sized,
)

pytestmark = pytest.mark.filterwarnings("error:tconv")

SIBLING = CARD._replace(name="H100 PCIe", sms=114)


def layer(size=16, channels=8, **changes):
    case = Case((2, channels, size, size), (channels, 1, 3, 3), padding=1, groups=channels)
    return problems(case, layout="contiguous", **changes)[0]._replace(tf32=False)


def serves(options=None, **arguments):
    return decide(layer(**arguments), **options or {}).candidate is not None


@pytest.mark.parametrize("change", [{"bias": False}, {"activation": "relu"}, {"size": 18}, {"size": 7}])
def test_an_entry_is_borrowed_across_bias_activation_and_resolution(change, tmp_path):
    deploy(tmp_path, entry := measured(layer()))
    with pytest.raises(CacheMissError, match="has no entry"):
        decide(layer(**change), on_miss="error")
    decision = decide(layer(**change), strict=True)
    assert (decision.entry, decision.is_borrowed, decision.candidate.config) == (entry, True, entry.config)


def test_and_on_another_card_of_the_architecture_alone(tmp_path):
    deploy(tmp_path, measured(candidate=OTHER))
    assert decide(card=SIBLING).candidate == OTHER
    with pytest.raises(CacheMissError, match="on H100 PCIe"):
        decide(card=SIBLING, on_miss="error")
    older = decide(card=CARD._replace(name="A100", arch="sm_80"))
    assert older.is_miss and "A100 (sm_80)" in older.reason and "the GPU H100 (sm_90)" in older.reason


@pytest.mark.parametrize("card", [CARD, SIBLING], ids=["own", "borrowed"])
@pytest.mark.parametrize("compete", [True, False], ids=["deciding", "running"])
def test_a_fused_layer_runs_the_config_that_it_has_won_with(card, compete, tmp_path):
    record = {"input": [2, 16, 8, 8], "weight": [16, 1, 3, 3], "padding": 1, "groups": 16}
    fused = parse_layer(record | {"norm_after": "running", "layout": "channels_last"})
    task = task_of(problem := fused.problem("fused_forward"))
    tuned = next(candidate for candidate in task.candidates(CARD) if candidate != task.default(card))
    deploy(tmp_path, measured(problem, tuned, trials=48))
    decision = select(op_of(problem), problem, card, current(), compete=compete)
    assert (decision.candidate, decision.is_borrowed) == (tuned, card is SIBLING)


def test_a_saving_must_hold_at_the_smaller_size(tmp_path):
    deploy(tmp_path, measured(layer(size=33), torch_us=200.0))
    assert serves(size=16)
    decision = decide(layer(size=14, bias=False))
    assert decision.is_miss and "plane 64x64 (here 16x16)" in decision.reason
    assert decision.reason.endswith("its saving may not hold")
    assert serves({"objective": "device"}, size=14, bias=False)


def test_a_saving_loses_what_torch_spent_on_a_bias_and_an_activation(tmp_path, monkeypatch):
    deploy(tmp_path, measured(layer(activation="relu")))
    # Each of the two passes over y now takes half of the saving.
    rate = 2 * (2 * 8 * 16 * 16 * 4) / 450
    monkeypatch.setattr("tconv.ops.conv.task.rates", lambda device: Rates(rate, 1, 1, 1, 1))
    assert serves()
    assert "may not hold" in decide(layer(bias=False)).miss_reason and not serves(bias=False)


def test_where_torch_has_won_it_is_no_miss_even_under_strict(tmp_path):
    deploy(tmp_path, entry := measured(layer(), torch_us=50.0))
    for size in (16, 18):
        decision = decide(layer(size), strict=True)
        assert (decision.candidate, decision.entry, decision.is_miss) == (None, entry, False)


def test_a_loss_says_nothing_of_a_much_larger_plane_and_hides_no_more_distant_win(tmp_path):
    deploy(tmp_path, loss := measured(layer(size=4), torch_us=50.0))
    assert decide(layer(size=8)).miss_reason.endswith("its loss may not hold")
    deploy(tmp_path, loss, measured(layer(size=32), torch_us=10_000.0))
    assert serves(size=8)


def test_entries_of_format_1_are_borrowed_only_for_as_much_work(tmp_path):
    document = json.loads((file := deploy(tmp_path, measured(layer()))).read_text())
    for name in ("arch", "sms", "cells", "clock", "noise_us", "default_us", "subject"):
        del document["entries"][0][name]
    file.write_text(json.dumps(document | {"version": 1}))
    assert serves(size=18, bias=False)
    assert "may not hold" in decide(layer(size=8)).miss_reason and not serves(size=8)


def test_a_plan_for_a_target_shows_what_a_deployed_file_lacks(tmp_path):
    deploy(tmp_path, measured(layer()))
    model = torch.nn.Sequential(*(tconv.nn.Conv2d(8, 8, size, padding=1, groups=8) for size in (3, 5)))
    with torch.no_grad():
        here, elsewhere = (
            tconv.explain(model, torch.randn(2, 8, 16, 16), target=arch) for arch in ("sm_90", "sm_80")
        )
    assert [row.is_ours for row in (*here.rows, *elsewhere.rows)] == [True, False, False, False]
    assert "no entry" in here.rows[1].reason and "race" not in str(here)


@pytest.mark.cuda
@pytest.mark.usefixtures("simulator")
class TestACall:
    @pytest.fixture
    def file(self, tmp_path):
        """It has the layer without its bias."""
        return deploy(tmp_path, measured(sized(bias=False), card=SIMULATED))

    @staticmethod
    def lacking(channels):
        module = tconv.nn.Conv1d(channels, channels, 3, padding=1, groups=channels, bias=False)
        return module.cuda().requires_grad_(False), torch.randn(4, channels, 12, device="cuda")

    def test_of_the_first_layer_that_it_lacks_gets_the_only_warning(self, file, launched):
        (model, x), (second, wider) = self.lacking(2), self.lacking(6)
        with pytest.warns(UserWarning) as caught:
            model(x), second(wider)
        (warning,) = caught
        reason = str(warning.message).partition(f"{file} has ")[2].partition(". This")[0]
        nearest = task_of(sized(bias=False))
        assert reason == (
            f"no entry for this GPU, Simulated H100 (sm_90); the nearest is {nearest}, "
            "which has groups 4 (here 2), x_channels 4 (here 2), y_channels 4 (here 2)"
        )
        assert tconv.explain(model, x).rows[0].reason == reason
        with tconv.options(strict=True), pytest.raises(RuntimeError, match="strict is set") as error:
            model(x)
        assert str(error.value).endswith(reason) and not launched

    @pytest.mark.parametrize("strict", [False, True])
    def test_under_torch_compile_hides_neither_the_warning_nor_the_error(self, strict, file):
        tconv.configure(strict=strict)
        model, x = self.lacking(2)
        with (
            pytest.raises(RuntimeError, match="strict")
            if strict
            else pytest.warns(UserWarning, match="no entry")
        ):
            torch.compile(model, backend="aot_eager")(x)

    @pytest.mark.parametrize("lengths", [(16, 12), (12, 16)])
    def test_borrows_for_its_own_size_within_a_bucket(self, lengths, launched, tmp_path):
        deploy(tmp_path, measured(sized(length=16, bias=False), card=SIMULATED, torch_us=124.0))
        with pytest.warns(UserWarning, match="may not hold"):
            for length in lengths:
                forward(length=length)
        assert [plan.problem.shape("x") for plan in launched if plan.problem.geometry.batch == 4] == [
            (4, 4, 16)
        ]

    def test_checks_a_borrowed_kernel_before_it_serves(self, file, monkeypatch):
        after_each_plan(monkeypatch, lambda plan, result: result.add_(1))
        with pytest.warns(UserWarning, match="fails its check"):
            forward()
        with tconv.options(strict=True), pytest.raises(RuntimeError, match=r"strict is set.*fails its check"):
            forward()


@pytest.mark.slow
@pytest.mark.cuda
def test_a_timm_model_is_tuned_shipped_folded_and_resized(times, launched, tmp_path):
    timm = pytest.importorskip("timm")
    model = timm.create_model("fastvit_t8", num_classes=5).cuda().eval().requires_grad_(False)
    model.stages = model.stages[:1]
    model.final_conv = model.head = torch.nn.Identity()
    tconv.convert(model)
    tconv.warm_up(model, torch.randn(1, 3, 64, 64, device="cuda"))
    commands.tconv("cache", "export", file := tmp_path / "tuned.json")

    folded, x = timm.utils.reparameterize_model(model), torch.randn(1, 3, 72, 72, device="cuda")
    tconv.convert(folded.requires_grad_(False))
    with tconv.options(backend="torch"):
        expected = model(x)
    tconv.configure(cache=file)
    times.timed.clear()
    rows = [row for row in tconv.explain(folded, x).rows if "dense" not in row.reason]
    assert len(rows) > 4 and all(row.is_ours and "borrowed" in row.reason for row in rows)
    launched.clear()
    torch.testing.assert_close(folded(x), expected, rtol=1e-4, atol=1e-4)
    assert (len(launched), times.timed) == (len(rows), [])

    file.write_text(file.read_text().replace("Simulated H100", "A100").replace("sm_90", "sm_80"))
    restart()
    launched.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.testing.assert_close(folded(x), expected, rtol=1e-4, atol=1e-4)
    (warning,) = caught
    assert "the GPU A100 (sm_80)" in str(warning.message) and not launched
