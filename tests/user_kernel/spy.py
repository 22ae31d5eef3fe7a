"""Decorates kernels that are really compiled, with a timer by which the later configs are the faster."""

import contextlib
import warnings

import torch
import triton

import tconv


class Spy:
    def __init__(self, monkeypatch):
        self.launches = []
        """The keywords of each launch, trials included."""
        self.timings = 0
        stock = triton.JITFunction.run

        def run(function, *arguments, warmup, **keywords):
            binary = stock(function, *arguments, warmup=warmup, **keywords)
            self.launches += [keywords] * (not warmup)
            return binary

        monkeypatch.setattr(triton.JITFunction, "run", run)

    def tuned(self, function, configs, key=(), sign=-1, **options):
        def do_bench(call, quantiles):
            call()
            self.timings += 1
            ran = self.launches[-1].items()
            return [100.0 + sign * [config.all_kwargs().items() <= ran for config in configs].index(True)] * 3

        return tconv.autotune(configs, key, do_bench=do_bench, **options)(function)


def blocks(*sizes, **options):
    return [triton.Config({"BLOCK": size}, **options) for size in sizes]


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).cuda()


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device="cuda")


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device="cuda")


def served(kernel):
    """The position of the latest call's config."""
    return kernel.configs.index(kernel.best_config)


def rejected(kernel):
    return [trial.user_attrs["reason"] for trial in kernel.study.trials if "reason" in trial.user_attrs]


@contextlib.contextmanager
def said():
    """Afterwards, the list holds tconv's warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield (messages := [])
    messages += [str(warning.message) for warning in caught if "tconv" in warning.filename]
