"""The autotuned kernels of Triton's tutorials, from the checkout that TRITON_CHECKOUT names."""

import ast
import importlib.util
import re
import sys

import pytest
import torch
import torch.nn.functional as F

from tests.user_kernel.upstream.swap import assert_near
from tools import cudasim

pytestmark = [pytest.mark.slow, pytest.mark.cuda]

SHARE = 2e-3
"""Of the largest value: two to four steps of float16."""


@pytest.fixture
def tutorial(swap, checkout, tmp_path, monkeypatch):
    """Imports a tutorial as far as the definition of `name`, and gives that. Its benchmarks come later."""

    def load(number, name, edit=str):
        (path,), kept = (checkout / "tutorials").glob(f"{number}-*.py"), []
        for statement in map(ast.unparse, ast.parse(path.read_text()).body):
            if not re.search(r"CublasLt|triton\.profiler", statement):
                kept.append(statement)
            if re.match(rf"(def )?{name}\b", statement):
                break
        # Triton reads a kernel's source from its file.
        (copy := tmp_path / f"tutorial_{number}.py").write_text(edit("\n".join(kept)))
        spec = importlib.util.spec_from_file_location(copy.stem, copy)
        monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
        monkeypatch.delenv("PYTEST_VERSION", raising=False)  # With it, attention has a single config.
        spec.loader.exec_module(module)
        return getattr(module, name)

    return load


@pytest.fixture
def without_tma(monkeypatch):
    """The simulator has no TMA. For sm_80, Triton compiles tensor descriptors into plain loads and stores."""
    if cudasim.is_active():
        monkeypatch.setenv("TRITON_OVERRIDE_ARCH", "sm80")


def normal(*shape):
    return torch.randn(shape).half().cuda()


def product(a, b):
    return a.cpu().double() @ b.cpu().double()


def test_matmul(swap, tutorial):
    matmul, a, b = tutorial("03", "matmul"), normal(272, 144), normal(144, 272)
    swap.check(lambda: {"c": matmul(a, b)}, {"c": product(a, b)}, SHARE, searched=["matmul_kernel"])
    assert swap.warned() == []


def test_grouped_matmul_which_writes_through_a_table_of_addresses(swap, tutorial):
    matmul = tutorial("08", "group_gemm_fn")
    lefts, rights = [normal(256, 128), normal(128, 256)], [normal(128, 128), normal(256, 256)]
    expected = dict(enumerate(map(product, lefts, rights)))
    swap.check(
        lambda: dict(enumerate(matmul(lefts, rights))), expected, SHARE, searched=["grouped_matmul_kernel"]
    )
    assert ["grouped_matmul_kernel" in own for own in swap.warned()] == [True] * (not swap.is_baseline)


@pytest.mark.parametrize("kind", ["", "_persistent", "_tma", "_tma_persistent", "_descriptor_persistent"])
def test_persistent_matmul(kind, swap, tutorial, request):
    if has_descriptors := kind not in ("", "_persistent"):
        request.getfixturevalue("without_tma")
    matmul, a, b = tutorial("09", f"matmul{kind}"), normal(144, 144), normal(272, 144)
    swap.check(
        lambda: {"c": matmul(a, b, warp_specialize=False) if has_descriptors else matmul(a, b.T)},
        {"c": product(a, b.T)},
        SHARE,
        searched=[f"matmul_kernel{kind}"],
    )
    assert swap.warned() == []


def causal_attention(attention, tokens):
    """A call on one head of normal inputs, and what is expected of it."""
    inputs, scale = [normal(1, 1, tokens, 64) for _ in "qkv"], 64**-0.5
    expected = F.scaled_dot_product_attention(*(own.cpu().double() for own in inputs), is_causal=True)
    return lambda: {"o": attention(*inputs, True, scale, False)}, {"o": expected}


@pytest.mark.parametrize("tokens", [1024, 2048])
def test_no_config_of_causal_attention_is_rejected(tokens, swap, tutorial, without_tma):
    swap.check(*causal_attention(tutorial("06", "attention"), tokens), SHARE, searched=["_attn_fwd"])
    assert swap.warned() == []


@pytest.mark.parametrize(
    ("tokens", "rows"), [(1024, 128), (2048, 128), (1024, 64)], ids=["1024", "2048", "in_the_first_config"]
)
def test_a_dropped_tile_of_causal_attention_is_rejected(tokens, rows, swap, tutorial, without_tma):
    """In one config, the last block of queries passes over the first 32 keys."""

    def plant(source):
        line = "lo, hi = (0, start_m * BLOCK_M)"
        assert source.count(line) == 1
        faulty = f"(BLOCK_M == {rows}) & (BLOCK_N == 32) & (start_m == {tokens // rows - 1})"
        return source.replace(line, f"lo, hi = (tl.where({faulty}, BLOCK_N, 0), start_m * BLOCK_M)")

    call, expected = causal_attention(tutorial("06", "attention", plant), tokens)
    results, ((_, kernel),) = call(), swap.kernels
    if swap.is_baseline:
        wrong = [
            kernel.best_config.kwargs
            for _ in swap.other_winners()
            if (call()["o"].cpu() - expected["o"]).abs().max() > SHARE * expected["o"].abs().max()
        ]
    else:
        assert_near(results, expected, SHARE)
        assert all("differ" in reason for _, _, reason in swap.rejected())
        wrong = [config for _, config, _ in swap.rejected()]
    assert {(config["BLOCK_M"], config["BLOCK_N"]) for config in wrong} == {(rows, 32)}
    assert ["_attn_fwd" in own for own in swap.warned()] == [True] * (not swap.is_baseline)
