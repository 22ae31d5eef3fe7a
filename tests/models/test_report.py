"""`model = tconv.convert(model)` names its mistake."""

import copy
import pickle

import pytest
import torch

import tconv

X = torch.ones(1, 4, 8)
USES = {
    "call": lambda model: model(X),
    "to": lambda model: model.to("cpu"),
    "cuda": lambda model: model.cuda(),
    "parameters": lambda model: model.parameters(),
    "a layer by name": lambda model: model.features,
    "a layer by number": lambda model: model[0],
    "compile": torch.compile,
    "DataParallel": lambda model: torch.nn.DataParallel(model)(X),
    "convert": tconv.convert,
    "revert": tconv.revert,
    "explain": lambda model: tconv.explain(model, X),
    "warm_up": lambda model: tconv.warm_up(model, X),
}


def model():
    return torch.nn.Sequential(torch.nn.Conv1d(4, 4, 3, groups=4))


@pytest.mark.parametrize("function", ["convert", "revert"])
@pytest.mark.parametrize("use", USES)
def test_a_report_that_is_used_as_the_model_says_so(use, function):
    with pytest.raises((TypeError, AttributeError), match=rf"not `model = tconv\.{function}\(model\)`"):
        USES[use](getattr(tconv, function)(model()))


def test_ddp_says_so_too():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        with pytest.raises(AttributeError, match="changes the model in place"):
            torch.nn.parallel.DistributedDataParallel(tconv.convert(model()))
    finally:
        torch.distributed.destroy_process_group()


def test_it_is_still_a_plain_object():
    report = tconv.convert(model())
    assert not hasattr(report, "parameters") and hasattr(report, "rows")
    for other in (copy.copy(report), copy.deepcopy(report), pickle.loads(pickle.dumps(report))):
        assert (other.rows, str(other)) == (report.rows, str(report))


def test_a_summary_does_not_claim_to_come_from_convert():
    summary = tconv.explain(model(), X)
    with pytest.raises(AttributeError) as caught:
        summary.parameters()
    assert "convert" not in str(caught.value)
