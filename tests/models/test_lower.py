"""`tconv.lower`, and the packages that AOTInductor makes of its programs."""

import copy
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

import tconv
from tconv.compiler import identity
from tconv.errors import ArgumentError, CacheMissError, MismatchError, UnsupportedError
from tconv.runtime import validation
from tconv.tuning.race import Race
from tests import commands
from tests.fused.support import block, images, scrambled, without_inductor
from tools import cudasim

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("simulator")]
STORED_PLANS = Path(__file__).parents[1] / "data" / "lowered_plans.json"


def depthwise(**more):
    return nn.Conv2d(4, 4, 3, padding=1, groups=4, **more)


def batch(size=2, last=True):
    return images(size, 4, 5, 6, last=last, device="cuda", dtype=torch.float32)


def deployed(*modules):
    model = scrambled(nn.Sequential(*modules)).cuda()
    with torch.no_grad():
        model(batch())  # So that the running statistics are not the identity's.
    return model.eval()


@torch.no_grad()
def tune(model, x):
    torch.compiler.reset()
    with without_inductor():
        torch.compile(model, backend="tconv")(x)


def servers(report):
    return {row.layer: row.served_by for row in report.rows}


def operators_in(program):
    return [node.target._opname for node in program.graph.nodes if node.op == "call_function"]


@torch.no_grad()
def assert_as_eager(run, model, x, kernels):
    run(x)
    cudasim.launches.clear()
    found = run(x)
    assert [each.kernel for each in cudasim.launches if not each.kernel.startswith("triton_")] == kernels
    torch.testing.assert_close(found, expected := model(x), rtol=1e-4, atol=1e-4)
    assert found.stride() == expected.stride()


@pytest.mark.oldest
@pytest.mark.parametrize("form", ["exported", "converted", "decomposed"])
def test_a_layer_is_lowered_with_its_norms_and_nothing_is_raced(form, monkeypatch):
    model, x = deployed(*block(affine=form != "converted")), batch()
    tune(model, x)
    monkeypatch.setattr(Race, "final", None)
    if form == "converted":
        tconv.convert(model)
    program = torch.export.export(model, (x,))
    program = program.run_decompositions() if form == "decomposed" else program
    assert list(servers(tconv.lower(program)).items()) == [("2", "fused_forward")]
    assert set(operators_in(program)) <= {"planned", "ones_like", "zeros_like"}
    program.validate()
    tconv.revert(model)
    assert_as_eager(program.module(), model, x, ["depthwise_slide"])
    assert [row.served_by for row in tconv.lower(program).rows] == ["fused_forward"]


def test_the_cache_of_an_eager_model_serves_its_layers_without_their_norms():
    model, x = deployed(depthwise(), nn.BatchNorm2d(4), depthwise(), nn.SiLU(True)), batch()
    tconv.convert(converted := copy.deepcopy(model))
    with torch.no_grad():
        converted(x)
    tconv.lower(program := torch.export.export(model, (x,)), strict=True)
    assert operators_in(program) == ["planned", "batch_norm", "planned"]
    assert_as_eager(program.module(), model, x, ["depthwise_tile"] * 2)


def test_each_layer_that_is_left_has_its_reason_and_strict_changes_nothing(torch_us):
    model, x = deployed(depthwise(), depthwise(dilation=2), nn.ConvTranspose2d(4, 4, 2, groups=4)), batch()
    tune(model[0], x)
    torch_us(0)
    tune(model[1], x)
    before = operators_in(program := torch.export.export(model, (x,)))
    with pytest.raises(CacheMissError, match="cannot serve 2: no entry"):
        tconv.lower(program, strict=True)
    assert operators_in(program) == before
    report = tconv.lower(program)
    assert servers(report) == {"0": "depthwise_tile", "1": "torch", "2": "torch"}
    assert "torch won" in report.rows[1].reason and "no entry" in report.rows[2].reason
    assert_as_eager(program.module(), model, x, ["depthwise_tile"])


def test_sizes_that_vary_and_norms_that_train_are_left():
    model, x = deployed(depthwise(), nn.BatchNorm2d(4)), batch()
    tune(model.train(), x)
    varying = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    with pytest.raises(CacheMissError, match="its sizes vary"):
        tconv.lower(varying, strict=True)
    assert "its sizes vary" in tconv.lower(varying).rows[0].reason
    tconv.lower(program := torch.export.export(model, (x,)))
    assert operators_in(program) == ["planned", "add_", "batch_norm"]


def test_a_kernel_that_fails_its_check_is_left_out(monkeypatch):
    def refuse(*arguments):
        raise MismatchError("y is wrong")

    tune(model := deployed(depthwise()), x := batch())
    monkeypatch.setattr(validation, "are_valid", lambda *arguments: False)
    monkeypatch.setattr(validation, "validate", refuse)
    with pytest.warns(UserWarning, match="y is wrong"):
        (row,) = tconv.lower(program := torch.export.export(model, (x,))).rows
    assert row.served_by == "torch" and "fails its check" in row.reason
    assert operators_in(program) == ["conv2d"]


def test_a_program_of_cpu_tensors_is_lowered_for_a_target_and_runs_on_either(tmp_path):
    tune(model := deployed(*block()), x := batch())
    commands.tconv("cache", "export", file := tmp_path / "tuned.json")
    program = torch.export.export(on_cpu := copy.deepcopy(model).cpu(), (x.cpu(),))
    with pytest.raises(CacheMissError, match='target="sm_90"'):
        tconv.lower(program, cache=file, strict=True)
    assert servers(tconv.lower(program, cache=file, target="sm_90")) == {"2": "fused_forward"}
    torch.export.save(program, tmp_path / "program.pt2")
    tconv.configure(cache=tmp_path / "empty")
    module = torch.export.load(tmp_path / "program.pt2").module()
    assert_as_eager(module, on_cpu, x.cpu(), [])
    assert_as_eager(module.cuda(), model, x, ["depthwise_slide"])


def test_a_layer_under_autocast_gets_its_casts():
    class Mixed(nn.Sequential):
        def forward(self, x):
            with torch.autocast("cuda", torch.bfloat16):
                return super().forward(x)

    tune(model := Mixed(depthwise()).cuda(), x := batch())
    program = torch.export.export(model, (x,))
    assert servers(tconv.lower(program)) == {"0": "depthwise_tile"}
    torch.testing.assert_close(program.module()(x), model(x), rtol=0.02, atol=0.02)


def test_an_export_under_autocast_must_be_lowered_under_it():
    model, x = deployed(depthwise()), batch()
    with torch.autocast("cuda", torch.bfloat16):
        tune(model, x)
        program = torch.export.export(model, (x,))
    with pytest.raises(ArgumentError, match="under the same autocast"):
        tconv.lower(program)
    with torch.autocast("cuda", torch.bfloat16):
        assert servers(tconv.lower(program)) == {"0": "depthwise_tile"}


@pytest.mark.parametrize(
    "read", [lambda y: y.view(2, -1), lambda y: y.as_strided((2, 120), (120, 1))], ids=["view", "as_strided"]
)
def test_a_graph_that_relies_on_the_exported_strides_keeps_them(read):
    class Flattening(nn.Sequential):
        def forward(self, x):
            return read(super().forward(x).contiguous())

    tune(model := Flattening(depthwise()).cuda(), x := batch())
    tconv.lower(program := torch.export.export(model, (x,)), strict=True)
    assert_as_eager(program.module(), model, x, ["depthwise_tile"])


def test_an_nchw_layer_takes_the_entry_of_the_layout_that_inductor_gave_it():
    tune(model := deployed(depthwise()), batch())
    tconv.lower(program := torch.export.export(model, (x := batch(last=False),)), strict=True)
    assert_as_eager(program.module(), model, x, ["depthwise_tile"])


@pytest.mark.long
def test_a_stored_graph_outlives_a_change_of_options_but_not_of_tconv(monkeypatch, tmp_path):
    def hits():
        torch.compiler.reset()
        counters.clear()
        (compiled := torch.compile(program.module()))(x)
        return compiled, counters["aot_autograd"]["autograd_cache_hit"]

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    tune(model := deployed(depthwise()), x := batch())
    tconv.lower(program := torch.export.export(model, (x,)))
    with torch.no_grad():
        with tconv.options(backend="torch"):
            assert_as_eager(hits()[0], model, x, [])
        compiled, found = hits()
        assert found == 1
        assert_as_eager(compiled, model, x, ["depthwise_tile"])
        monkeypatch.setattr(identity, "_source_digest", lambda: "another")
        assert hits()[1] == 0


@pytest.mark.slow
def test_a_lowered_program_compiles_with_the_cpp_wrapper():
    tune(model := deployed(depthwise()), x := batch())
    tconv.lower(program := torch.export.export(model, (x,)))
    assert_as_eager(
        torch.compile(program.module(), options={"cpp_wrapper": True}), model, x, ["depthwise_tile"]
    )


def test_misuse_is_named(tmp_path):
    tune(model := deployed(depthwise()), x := batch())
    with pytest.raises(TypeError, match=r"what torch\.export\.export returns, not Sequential"):
        tconv.lower(model)
    program = torch.export.export(model, (x,))
    with pytest.raises(ArgumentError, match="no cache at"):
        tconv.lower(program, cache=tmp_path / "misspelt")
    with pytest.raises(AttributeError, match="in place"):
        tconv.lower(program).module()
    with pytest.raises(UnsupportedError, match="for inference"):
        program.module()(x).sum().backward()
    with pytest.raises(ArgumentError, match=r"lowered for a torch.float32 tensor \[2, 4, 5, 6\]"):
        program.graph_module(*program.state_dict.values(), batch(3))


def test_the_plans_of_stored_programs_still_run():
    x, weight = batch(), torch.randn(4, 1, 3, 3, device="cuda")
    plain, fused = map(json.dumps, json.loads(STORED_PLANS.read_text()))
    mean, variance, gamma, beta = vectors = torch.rand(4, 4, device="cuda")
    expected = torch.conv2d(x, weight, padding=1, groups=4)
    normalised = nn.functional.batch_norm(expected, mean, variance, gamma, beta)
    for plan, norm, result in ((plain, [None] * 4, expected), (fused, vectors, normalised)):
        cudasim.launches.clear()
        found = torch.ops.tconv.planned(x, weight, None, *[None] * 4, *norm, plan, True)
        torch.testing.assert_close(found, result, rtol=1e-4, atol=1e-4)
        assert cudasim.launches


DEPLOYED = """
import sys
sys.modules["tconv"] = sys.modules["triton"] = None
import torch, cudasim

model = torch._inductor.aoti_load_package("model.pt2")
x, expected = torch.load("tensors.pt")
with torch.cuda.stream(stream := torch.cuda.Stream()):
    torch.testing.assert_close(model(x), expected, rtol=1e-4, atol=1e-4)
assert {launch.stream for launch in cudasim.launches} == {stream.cuda_stream}
print(*(launch.kernel for launch in cudasim.launches if not launch.kernel.startswith("triton_")))
"""


@pytest.mark.long
def test_a_package_of_an_nchw_model_runs_with_no_tconv_no_triton_and_no_compiler(tmp_path, monkeypatch):
    up = nn.ConvTranspose2d(4, 4, 2, 2, groups=4)
    model = deployed(nn.Conv2d(4, 4, 1), *block(), up, nn.LeakyReLU(0.3), nn.Flatten(), nn.Linear(480, 3))
    tune(model, x := batch(last=False))
    up.weight.data = torch.randn(17, device="cuda")[1:].view_as(up.weight)  # Off its alignment.
    tconv.lower(program := torch.export.export(model, (x,)), strict=True)
    options = {"compile_threads": 1, "triton.autotune_pointwise": False}
    kernels = ["depthwise_slide", "depthwise_tile"]
    assert_as_eager(torch.compile(program.module(), options=options), model, x, kernels)
    path = str(tmp_path / "model.pt2")
    torch._inductor.aoti_compile_and_package(program, package_path=path, inductor_configs=options)
    torch.save((x, model(x).detach()), tmp_path / "tensors.pt")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert (
        subprocess.check_output([sys.executable, "-c", DEPLOYED], cwd=tmp_path, text=True).split() == kernels
    )
