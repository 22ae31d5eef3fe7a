"""Other people's code, with another decorator in the place of `triton.autotune`."""

import functools
import math
import random

import torch
import triton

import tconv
from tconv.ops.user_kernel import traced

DECORATORS = {"triton": triton.autotune, "tconv": tconv.autotune, "adoption": triton.autotune}
SKIPPED_BY_TRITON = ("OutOfResources", "CompileTimeAssertionFailure", "PTXASError")


def timer(seed):
    """A `do_bench` that launches once, and draws the time."""
    draws = random.Random(seed)

    def do_bench(launch, quantiles):
        launch()
        return [draws.uniform(1, 2)] * len(quantiles)

    return do_bench


def assert_near(results, expected, share):
    """Each tensor is within this share of the largest value that is expected of it."""
    assert results.keys() == expected.keys()
    for name, tensor in expected.items():
        wanted, got = tensor.detach().cpu().double(), results[name].detach().cpu().double()
        limit = share * wanted.abs().max().item()
        assert limit > 0 or not share
        torch.testing.assert_close(got, wanted, rtol=0, atol=limit, msg=f"{name}: {{}}".format)


class Swap:
    """Stands in for `triton.autotune`, and keeps the kernels that it has decorated."""

    def __init__(self, name, caught):
        self.is_baseline, self.kernels, self._caught = name == "triton", [], caught
        self.autotune = functools.wraps(DECORATORS[name])(functools.partial(self._autotune, DECORATORS[name]))

    def _autotune(self, decorator, *arguments, **keywords):
        def decorate(function):
            inner = function
            while hasattr(inner, "fn"):
                inner = inner.fn
            timed = keywords | {"do_bench": timer(inner.__name__), "cache_results": False}
            kernel = decorator(*arguments, **timed)(function)
            self.kernels.append((inner.__name__, kernel))
            return kernel

        return decorate

    def _searches(self):
        return [(name, kernel) for name, kernel in self.kernels if hasattr(kernel, "configs_timings")]

    def searched(self):
        """The names of the kernels that have tried two configs or more."""
        return {name for name, kernel in self._searches() if len(kernel.configs_timings) > 1}

    def rejected(self):
        """The kernel, the config and the reason of each failed trial that Triton would not have skipped."""
        return [
            (name, trial.params, reason)
            for name, kernel in self._searches()
            for trial in ([] if self.is_baseline else traced._selection_of(kernel, {}).study.trials)
            if (reason := trial.user_attrs.get("reason")) and not reason.startswith(SKIPPED_BY_TRITON)
        ]

    def warned(self):
        return [str(own.message) for own in self._caught if issubclass(own.category, UserWarning)]

    def other_winners(self):
        """In the baseline, lets each config that ran serve in turn, to show that none should be rejected."""
        if not self.is_baseline:
            return
        fit = [
            (kernel, [config for config, times in kernel.configs_timings.items() if times[0] < math.inf])
            for _, kernel in self._searches()
        ]
        for turn in range(max(len(configs) for _, configs in fit)):
            for kernel, configs in fit:
                kernel.cache = dict.fromkeys(kernel.cache, configs[turn % len(configs)])
            yield turn

    def check(self, call, expected, share, *, searched, repeat_share=0):
        """`call()` gives the expected tensors by name, and gives them again. Just these kernels search."""
        assert_near(first := call(), expected, share)
        assert not self.rejected(), "\n".join(map(str, self.rejected()))
        assert self.searched() == set(searched), self.searched() ^ set(searched)
        assert_near(call(), first, repeat_share)
        for _ in self.other_winners():
            assert_near(call(), expected, share)
