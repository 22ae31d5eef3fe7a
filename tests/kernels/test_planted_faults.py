"""The check of compiled PTX fails on copies of real kernels, each with one fault put in."""

import importlib.util
import inspect

import pytest

from tconv.errors import KernelError
from tconv.ops.conv.kernels.depthwise import banded_wgrad
from tests.kernels.pipelines import PIPELINES, require_right
from tools.ptxrun import PtxError

pytestmark = [pytest.mark.ptx, pytest.mark.oldest, pytest.mark.parametrize("way", ["sm_90"])]


@pytest.fixture
def banded_wgrad_with(tmp_path):
    def planted(old, new):
        source = inspect.getsource(banded_wgrad)
        assert source.count(old) == 1
        (path := tmp_path / "planted.py").write_text(source.replace(old, new))
        spec = importlib.util.spec_from_file_location("planted", path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module.FAMILY

    return planted


def run(name, family, way):
    pipeline = PIPELINES[name]
    require_right(pipeline.problem, family, pipeline.configs(family, way)[0], way)


def test_a_wrong_value(way, banded_wgrad_with, ptx_runs):
    family = banded_wgrad_with("diagonal += band.lead", "diagonal += 1 + band.lead")
    with pytest.raises(KernelError, match="differ"):
        run("banded_wgrad", family, way)
    assert ptx_runs[0].kernel.name == "depthwise_banded_wgrad"


def test_a_load_without_its_mask(way, banded_wgrad_with):
    family = banded_wgrad_with("y_view.spatial[LAST]), is_column, 0.0\n", "y_view.spatial[LAST])\n")
    with pytest.raises(PtxError, match=r"depthwise_banded_wgrad: out of bounds.*planted\.py"):
        run("banded_wgrad", family, way)


# This plants the race that common/row_sums.py describes, which lies in how Triton allots buffers.
def test_a_16_bit_operand_that_is_also_summed(way, banded_wgrad_with):
    family = banded_wgrad_with("= add_row_sums(strips, bias_sums)", "+= tl.sum(widen(strips), 1)[:, None]")
    with pytest.raises(PtxError, match="depthwise_banded_wgrad: race"):
        run("banded_wgrad", family, way)
