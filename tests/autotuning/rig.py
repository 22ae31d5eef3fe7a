"""Runs users' kernels on the fake GPU: they are jitted as for a real one, and interpreted when launched."""

import functools

import triton
from triton.runtime.interpreter import InterpretedFunction

from tconv.autotuning.sample import Sample
from tconv.hardware import gpu
from tconv.launch.triton_api import interpreter, language

ANYWHERE = [range(2**64)]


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
            self.launches.append(keywords)
            self.before_launch(keywords)
            with language.interpreting(), interpreter._interpreting(ANYWHERE, ANYWHERE):
                _interpreted(function.fn).run(*arguments, grid=grid, warmup=warmup, **keywords)

        monkeypatch.setattr(triton.JITFunction, "run", run)
        fake.call_time = self._time_of

    def _time_of(self, call):
        assert call.func.__func__ is Sample.launch
        config = call.func.__self__.configs[call.args[0]].all_kwargs()
        if call not in self.fake.warm:
            self.timed.append(config)
        return gpu.Timing(self.time(config), 1.0)


_interpreted = functools.cache(InterpretedFunction)
