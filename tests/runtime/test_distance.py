"""What an entry says of a call of another size, whether it is the layer's own or borrowed."""

import pytest

from tconv.cache.store import Store
from tconv.errors import CacheMissError
from tconv.ops.conv.op import CONV
from tconv.runtime.fallback import warn_of_miss
from tconv.settings import current
from tests.runtime.support import CARD, DEFAULT, OTHER, decide, deploy, measured, sized

SMALL, LARGE = sized(batch=1), sized(batch=256)


@pytest.fixture(params=["own", "another card's", "another layer's"])
def entry_at(request):
    card = CARD._replace(name="H200") if request.param == "another card's" else CARD
    activation = "relu" if request.param == "another layer's" else None
    return lambda batch, **times: measured(sized(batch, activation=activation), card=card, **times)


def test_a_loss_decides_for_a_smaller_call_and_for_one_twice_as_large(entry_at, tmp_path):
    deploy(tmp_path, loss := entry_at(4, torch_us=50.0))
    for batch in (1, 4, 8):
        decision = decide(sized(batch), strict=True)
        assert (decision.candidate, decision.entry, decision.is_miss) == (None, loss, False)


def test_for_a_far_larger_call_it_is_a_miss(entry_at, tmp_path):
    deploy(tmp_path, entry_at(1, torch_us=50.0))
    with pytest.warns(UserWarning, match=r"batch 1 \(here 256\).* so its loss may not hold"):
        warn_of_miss(decide(LARGE), CONV, LARGE, current())
    with pytest.raises(CacheMissError, match=r"strict is set.*its loss may not hold"):
        decide(LARGE, strict=True)
    with pytest.raises(CacheMissError, match='on_miss="error"'):
        decide(LARGE, on_miss="error")


def test_a_near_loss_is_no_miss_under_on_miss_error(tmp_path):
    deploy(tmp_path, loss := measured(sized(4), torch_us=50.0))
    assert [decide(sized(batch), on_miss="error").entry for batch in (1, 4, 8)] == [loss] * 3


def test_a_saving_holds_for_a_larger_call_and_does_not_grow(entry_at, tmp_path):
    deploy(tmp_path, entry_at(1, torch_us=130.0))
    assert decide(LARGE, strict=True).candidate == DEFAULT
    deploy(tmp_path, entry_at(1, torch_us=110.0))
    assert decide(LARGE).candidate is None


def test_a_saving_shrinks_with_the_call(entry_at, tmp_path):
    deploy(tmp_path, entry_at(64, torch_us=130.0))
    served = {
        objective: [batch for batch in (64, 48, 32, 1) if decide(sized(batch), objective=objective).candidate]
        for objective in ("auto", "device")
    }
    assert served == {"auto": [64, 48], "device": [64, 48, 32]}


@pytest.mark.parametrize("options", [{"strict": True}, {"on_miss": "error"}], ids=str)
def test_a_saving_that_has_shrunk_away_is_a_miss_only_if_it_is_borrowed(options, tmp_path):
    deploy(tmp_path, measured(sized(64), torch_us=130.0))
    decision = decide(SMALL, **options)
    assert decision.candidate is None and decision.reason.endswith("saves less than it costs the host")
    with pytest.raises(CacheMissError):
        decide(SMALL, CARD._replace(name="H200"), **options)


@pytest.mark.parametrize(
    ("torch_us", "settled"), [(50.0, [4, 8, 16]), (1000.0, [4, 8, 16]), (130.0, [8, 16])]
)
def test_a_folder_races_beyond_the_next_bucket_and_where_a_saving_has_shrunk_away(torch_us, settled, cache):
    Store(cache).write(measured(sized(8), torch_us=torch_us))
    assert [batch for batch in (2, 4, 8, 16, 32) if not decide(sized(batch)).to_race] == settled


def test_the_nearest_entry_serves_and_the_layers_own_before_a_borrowed_one(tmp_path):
    sibling = measured(sized(16), card=CARD._replace(name="H200"))
    deploy(tmp_path, far := measured(SMALL), near := measured(sized(64), OTHER), sibling)
    assert [decide(sized(batch)).entry for batch in (2, 16)] == [far, near]
