"""Runs users' kernels on the fake GPU: they are jitted as for a real one, and interpreted when launched."""

import functools
import types

import triton
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import create_function_from_signature

from tconv.hardware import gpu
from tconv.launch.triton_api import interpreter, language

ANYWHERE = [range(2**64)]
TARGET = GPUTarget("cuda", 90, 32)


class Rig:
    def __init__(self, fake, monkeypatch):
        self.fake = fake
        self.launches = []
        """The keywords of each launch, trials included."""
        self.timed = []
        """The values of each config that was timed, once for each timing."""
        self.time = lambda config: 1000 / config["BLOCK"]
        """In microseconds."""
        self.before_launch = lambda keywords: None

        def run(function, *arguments, grid, warmup, **keywords):
            if warmup:
                return lowered(function, arguments, keywords)
            self.launches.append(keywords)
            self.before_launch(keywords)
            with language.interpreting(), interpreter._interpreting(ANYWHERE, ANYWHERE):
                _interpreted(function.fn).run(*arguments, grid=grid, warmup=warmup, **keywords)

        monkeypatch.setattr(triton.JITFunction, "run", run)
        fake.call_time = self._time_of

    def _time_of(self, call):
        config = call.sample.configs[call.number].all_kwargs()
        if call not in self.fake.warm:
            self.timed.append(config)
        return gpu.Timing(self.time(config), 1.0)


def lowered(function, arguments, keywords):
    """Stands for a binary. It is compiled only as far as Triton's IR, which is quick."""
    backend, keywords = make_backend(TARGET), keywords | {"enable_fp_fusion": True}
    bound = create_function_from_signature(function.signature, function.params, backend)(
        *arguments, **keywords
    )
    options, *specialization = function._pack_args(backend, keywords, *bound)
    source, context, stages = ASTSource(function, *specialization), ir.context(), {}
    ir.load_dialects(context)
    backend.load_dialects(context)
    backend.add_stages(stages, options, source.language)
    with language.compiling():
        codegen = backend.get_codegen_implementation(options)
        module = source.make_ir(TARGET, options, codegen, backend.get_module_map(), context)
    return types.SimpleNamespace(asm={"ttir": str(stages["ttir"](module, {}))}, src=source)


_interpreted = functools.cache(InterpretedFunction)
