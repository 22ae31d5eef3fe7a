"""Notes the launches of users' kernels on the simulator, and plants their times."""

import weakref

import triton

from tconv.hardware import gpu
from tests.rigged import plant_times


class Rig:
    def __init__(self, monkeypatch):
        self.launches = []
        """The keywords of each launch, trials included."""
        self.timed = []
        """The values of each config that was timed, once for each timing."""
        self.time = lambda config: 1000 / config["BLOCK"]
        """In microseconds."""
        self.before_launch = lambda keywords: None
        self._seen = weakref.WeakSet()
        stock = triton.JITFunction.run

        def run(function, *arguments, grid, warmup, **keywords):
            if not warmup:
                self.launches.append(keywords)
                self.before_launch(keywords)
            return stock(function, *arguments, grid=grid, warmup=warmup, **keywords)

        monkeypatch.setattr(triton.JITFunction, "run", run)
        plant_times(monkeypatch, self._timing_of)

    def _timing_of(self, lap):
        config = lap.sample.configs[lap.number].all_kwargs()
        if lap not in self._seen:
            self._seen.add(lap)
            self.timed.append(config)
            lap()
        return gpu.Timing(self.time(config), 1.0)
