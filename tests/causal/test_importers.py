"""`install` and the modules that import causal-conv1d, in each of the ways that real ones do."""

import importlib
import sys
import uuid

import pytest
import torch

import tconv
from tconv.causal import causal_conv1d_fn, functions

GUARDED = "try:\n    {}\nexcept ImportError:\n    {}\n"
OPTIONAL = GUARDED.format("from causal_conv1d import causal_conv1d_fn", "causal_conv1d_fn = None")
REAL = {"causal_conv1d/__init__.py": "def causal_conv1d_fn(): pass\ndef causal_conv1d_update(): pass"}


@pytest.fixture
def provide(tmp_path, monkeypatch):
    """Writes files to a folder that is first on the path, and hides the loaded packages of their names."""
    tops, hidden = set(), {}

    def unload():
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in tops}

    def write(files):
        for name, text in files.items():
            (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            for folder in path.relative_to(tmp_path).parents[:-1]:
                (tmp_path / folder / "__init__.py").touch()
            path.write_text(text)
            tops.add(name.partition("/")[0].removesuffix(".py"))
        hidden.update(unload())
        monkeypatch.syspath_prepend(tmp_path)

    yield write
    tconv.causal.uninstall()
    unload()
    sys.modules.update(hidden)


def told_of(caplog):
    return [record.args[0] for record in caplog.records if "install()" in record.msg]


@pytest.mark.parametrize("is_real", [False, True])
@pytest.mark.parametrize(
    ("statement", "use"),
    [
        ("from causal_conv1d import causal_conv1d_fn as alias", "alias"),
        ("import causal_conv1d as alias", "alias.causal_conv1d_fn"),
    ],
)
def test_any_package_is_reached_under_any_name(statement, use, is_real, provide, caplog):
    source = GUARDED.format(statement, "alias = None") + f"def used(): return {use}"
    provide({"anyones/mixer.py": source} | (REAL if is_real else {}))
    before = (module := importlib.import_module("anyones.mixer")).alias
    tconv.causal.install()
    assert module.used() is causal_conv1d_fn and not told_of(caplog)
    tconv.causal.uninstall()
    assert module.alias is before and (before is not None) == is_real


KEEPING = {
    "a flag": GUARDED.format(
        "from causal_conv1d import causal_conv1d_fn; HAS = True", "causal_conv1d_fn = None; HAS = False"
    ),
    "a derived flag": OPTIONAL + "is_fast = all((causal_conv1d_fn, 1))",
    "a tested flag": "import sys\nHAS = 'causal_conv1d' in sys.modules\ncausal_conv1d_fn = None\n"
    "if HAS:\n from causal_conv1d import causal_conv1d_fn",
    "an attribute": OPTIONAL + "class Layer:\n def __init__(self): self.run = causal_conv1d_fn",
    "a default": OPTIONAL + "def mix(run=causal_conv1d_fn): pass",
}
LEFT_ALONE = {
    "a second import": GUARDED.format(
        "from causal_conv1d import causal_conv1d_fn; import absent", "causal_conv1d_fn = absent = None"
    ),
    "other parts": OPTIONAL + "class Layer:\n def __init__(self):\n  if causal_conv1d_fn: self.weight = 1",
    "skipped definitions": OPTIONAL + "if causal_conv1d_fn:\n class Fused: pass",
    "a name of a fork": GUARDED.format(
        "from causal_conv1d import causal_conv1d_fn, more", "causal_conv1d_fn = more = None"
    ),
    "its own fallback": GUARDED.format(
        "from causal_conv1d import causal_conv1d_fn", "causal_conv1d_fn = print"
    ),
    "no name": GUARDED.format("from causal_conv1d import causal_conv1d_fn", "HAS = False"),
    "another package's": GUARDED.format("from absent import causal_conv1d_fn", "causal_conv1d_fn = None"),
}


@pytest.mark.parametrize("way", KEEPING | LEFT_ALONE)
def test_a_module_that_may_go_without_is_named_once(way, provide, caplog):
    provide({"mixer.py": (KEEPING | LEFT_ALONE)[way]})
    before = dict(vars(module := importlib.import_module("mixer")))
    tconv.causal.install()
    tconv.causal.install()
    assert vars(module) == before | ({"causal_conv1d_fn": causal_conv1d_fn} if way in KEEPING else {})
    assert told_of(caplog) == ["mixer"]


@pytest.mark.parametrize("way", KEEPING)
def test_a_module_that_is_imported_later_needs_nothing(way, provide, caplog):
    provide({"script.py": f"import tconv\ntconv.causal.install()\n{KEEPING[way]}\ntconv.causal.install()"})
    assert importlib.import_module("script").causal_conv1d_fn is causal_conv1d_fn and not told_of(caplog)


def test_a_package_is_left_whole_if_one_of_its_modules_cannot_follow(provide, caplog):
    provide({"anyones/layer.py": OPTIONAL, "anyones/fused.py": LEFT_ALONE["a second import"]})
    layer, _ = map(importlib.import_module, ("anyones.layer", "anyones.fused"))
    tconv.causal.install()
    assert layer.causal_conv1d_fn is None and told_of(caplog) == ["anyones.layer", "anyones.fused"]


FUSED = GUARDED.format(
    "from causal_conv1d import causal_conv1d_fn; import causal_conv1d_cuda",
    "causal_conv1d_fn, causal_conv1d_cuda = None, None",
)


@pytest.mark.parametrize("is_later", [False, True])
@pytest.mark.parametrize("real", [{}, {"causal_conv1d_cuda.py": "raise ImportError('undefined symbol')"}])
def test_an_old_mamba_ssm_gets_the_extension(real, is_later, provide, launched, triton_backend):
    provide({"mamba_ssm/ops.py": FUSED} | real)
    if not is_later:
        importlib.import_module("mamba_ssm.ops")
    tconv.causal.install()
    extension, x, weight = (
        importlib.import_module("mamba_ssm.ops").causal_conv1d_cuda,
        *torch.ones(2, 1, 1, 2),
    )
    assert extension.causal_conv1d_fwd(x, weight[0], None, None, None, None, False).tolist() == [[[1, 2]]]
    dx, dw, *_ = extension.causal_conv1d_bwd(x, weight[0], None, x, None, None, None, None, False, False)
    assert (dx.tolist(), dw.tolist()) == ([[[2, 1]]], [[1, 2]])
    assert extension.causal_conv1d_update is functions.causal_conv1d_update_function
    assert launched.kernels == ["causal_forward", "depthwise_backward"]


def test_a_real_extension_stays(provide, caplog):
    provide({"mamba_ssm/ops.py": FUSED, "causal_conv1d_cuda.py": ""} | REAL)
    real = (module := importlib.import_module("mamba_ssm.ops")).causal_conv1d_cuda
    tconv.causal.install()
    assert module.causal_conv1d_cuda is sys.modules["causal_conv1d_cuda"] is real
    assert module.causal_conv1d_fn is causal_conv1d_fn and told_of(caplog) == ["mamba_ssm.ops"]


def test_a_real_package_with_older_arguments_stays(provide, caplog):
    provide(REAL | {"causal_conv1d-1.1.3.dist-info/METADATA": "Name: causal_conv1d\nVersion: 1.1.3.post1"})
    tconv.causal.install()
    assert importlib.import_module("causal_conv1d").__file__ and told_of(caplog) == ["causal_conv1d"]


PROBED = """
from transformers.utils.import_utils import is_causal_conv1d_available
if is_causal_conv1d_available():
    from causal_conv1d import causal_conv1d_fn
else:
    causal_conv1d_fn = None
is_fast_path_available = all((causal_conv1d_fn,))
"""
OLD_TRANSFORMERS = {
    "transformers/utils/import_utils.py": """
import functools, importlib.util
@functools.lru_cache
def is_causal_conv1d_available():
    return importlib.util.find_spec("causal_conv1d") is not None
def lazy_load_kernel(name):
    return is_causal_conv1d_available() and importlib.import_module("causal_conv1d")
""",
    "transformers/models/old/modeling_old.py": PROBED,
    "transformers/models/lazy/modeling_lazy.py": "from ...utils.import_utils import lazy_load_kernel",
    "transformers/models/new/modeling_new.py": "def causal_conv1d_fn(weight, hidden_states): pass",
    "transformers_modules/modeling_hub.py": PROBED,
}
OLD, LAZY, NEW = (f"transformers.models.{name}.modeling_{name}" for name in ("old", "lazy", "new"))


@pytest.mark.parametrize("is_real", [False, True])
@pytest.mark.parametrize("is_later", [False, True])
def test_an_old_modeling_file_gets_the_functions_and_keeps_its_path(is_later, is_real, provide, caplog):
    provide(OLD_TRANSFORMERS | (REAL if is_real else {}))
    if not is_later:
        importlib.import_module(OLD)
    tconv.causal.install()
    assert importlib.import_module("transformers.utils.import_utils").is_causal_conv1d_available()
    module = importlib.import_module(OLD)
    assert module.causal_conv1d_fn is causal_conv1d_fn and module.is_fast_path_available == is_real
    assert told_of(caplog) == [OLD]
    assert importlib.import_module("transformers_modules.modeling_hub").causal_conv1d_fn is causal_conv1d_fn


def test_transformers_forgets_the_package_with_uninstall(provide):
    provide(OLD_TRANSFORMERS)
    tconv.causal.install()
    assert importlib.import_module("transformers.utils.import_utils").is_causal_conv1d_available()
    tconv.causal.uninstall()
    assert importlib.import_module(OLD).causal_conv1d_fn is None


def test_modeling_files_that_tconv_cannot_serve_are_left_alone(provide, caplog):
    provide(OLD_TRANSFORMERS)
    tconv.causal.install()
    assert not importlib.import_module(LAZY).lazy_load_kernel("causal-conv1d")
    assert importlib.import_module(NEW).causal_conv1d_fn.__module__ == NEW
    assert told_of(caplog) == [LAZY, NEW]
    assert sys.modules["causal_conv1d"].causal_conv1d_fn is causal_conv1d_fn


MIXER = """
import torch
from torch import nn


def mix(x, conv1d, out_proj):
    if causal_conv1d_fn is None:
        return out_proj(conv1d(x)[..., :-2])
    return causal_conv1d_fn(x, conv1d.weight[:, 0], conv1d.bias) @ out_proj.weight.T


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.filters = nn.ModuleList([nn.Conv1d(4, 4, 3, padding=2, groups=4)])
        self.out_proj = nn.Linear(6, 6, bias=False)

    def forward(self, x):
        return mix(x, self.filters[0], self.out_proj)
"""


class Wrapper(torch.nn.Module):
    """As PEFT's layers are."""

    def __init__(self, base_layer):
        super().__init__()
        self.base_layer = base_layer

    weight = property(lambda self: self.base_layer.weight)

    def forward(self, x):
        return self.base_layer(x) + 1


class Shifted(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) + 1


class Doubling(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        return 2 * result if function is torch.conv1d else result


def shift(layer, given, y):
    return y + 1


def within(block):
    def run(mixer, x):
        with block():
            return mixer(x)

    return run


def hooked_and_compiled(mixer, x):
    torch.compiler.reset()
    with mixer.filters[0].register_forward_hook(shift):
        return torch.compile(mixer, backend="eager", fullgraph=True)(x)


HARMLESS = {
    "none": lambda mixer, x: mixer(x),
    "converted": lambda mixer, x: (tconv.convert(mixer), mixer(x))[1],
    "a default device": within(lambda: torch.device("cpu")),
    "compiled": lambda mixer, x: torch.compile(mixer, backend="eager", fullgraph=True)(x),
}
TOOLS = {
    "a hook": lambda mixer, x: within(lambda: mixer.filters[0].register_forward_hook(shift))(mixer, x),
    "a global hook": within(lambda: torch.nn.modules.module.register_module_forward_hook(shift)),
    "a hook, compiled": hooked_and_compiled,
    "a wrapper": lambda mixer, x: (setattr(mixer, "out_proj", Wrapper(mixer.out_proj)), mixer(x))[1],
    "a subclass": lambda mixer, x: (setattr(mixer.out_proj, "__class__", Shifted), mixer(x))[1],
    "another forward": lambda mixer, x: (setattr(mixer.out_proj, "forward", torch.sin), mixer(x))[1],
    "a function mode": within(Doubling),
    "torch.fx": lambda mixer, x: torch.fx.symbolic_trace(mixer)(x),
}


@pytest.mark.cuda
@pytest.mark.oldest
@pytest.mark.parametrize("tool", HARMLESS | TOOLS)
@pytest.mark.parametrize("is_imported", [True, False])
def test_a_layer_keeps_its_adapters_and_hooks(is_imported, tool, provide, device, launched, caplog):
    title = f"mixer_{uuid.uuid4().hex}"  # Dynamo remembers a module by its name.
    provide({f"{title}.py": OPTIONAL + MIXER})
    run, x = (HARMLESS | TOOLS)[tool], torch.randn(2, 4, 6, device=device)

    def built():
        torch.manual_seed(0)
        return importlib.import_module(title).Mixer().to(device)

    mixer = built() if is_imported else None
    tconv.causal.install()
    found, kernels = run(mixer or built(), x), set(launched.kernels)
    tconv.causal.uninstall()
    assert not hasattr(type(built()).forward, "__wrapped__")
    provide({f"{title}_plain.py": OPTIONAL + MIXER})
    title, installed = f"{title}_plain", title
    with tconv.options(backend="torch"):
        torch.testing.assert_close(found, run(built(), x))
    assert (kernels, told_of(caplog)) == ((set(), [installed]) if tool in TOOLS else ({"causal_forward"}, []))


def test_a_module_that_cannot_go_without_the_package_keeps_it_and_is_named(provide, caplog):
    provide({"mixer.py": KEEPING["a flag"] + MIXER})
    tconv.causal.install()
    TOOLS["a hook"]((module := importlib.import_module("mixer")).Mixer(), torch.randn(2, 4, 6))
    assert module.causal_conv1d_fn is causal_conv1d_fn and told_of(caplog) == ["mixer"]


@pytest.mark.cuda
@pytest.mark.oldest
@pytest.mark.parametrize("is_imported", [True, False])
def test_one_graph_may_hold_layers_with_and_without_adapters(is_imported, provide, device):
    provide({f"mixers_{is_imported}.py": OPTIONAL + MIXER})
    if not is_imported:
        tconv.causal.install()
    mixer, x = importlib.import_module(f"mixers_{is_imported}").Mixer, torch.randn(2, 4, 6, device=device)
    model = torch.nn.Sequential(mixer(), mixer()).to(device)
    model[1].filters[0].register_forward_hook(shift)
    tconv.causal.install()
    torch.compiler.reset()
    found = torch.compile(model, backend="eager", fullgraph=True)(x)
    torch.testing.assert_close(found, model(x))
    assert sys.modules[mixer.__module__].causal_conv1d_fn is None
