"""The private names by which torch.compile and torch.export take a Triton kernel into a graph."""

import contextlib
import contextvars
import importlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)

# What an autotuner's launch changes.
_RESULTS = ("best_config", "cache", "configs_timings", "bench_time", "study")

_is_torchs = contextvars.ContextVar("tconv.is_torchs_launch", default=False)


class TracedLaunch:
    """One `kernel[grid](...)`. Under Dynamo its values are variables, and otherwise fake or real ones."""

    def __init__(
        self, hopifier: Any, variable: Any, arguments: Sequence[Any], keywords: Mapping[str, Any], tracer: Any
    ) -> None:
        self.kernel, self.grid = variable.kernel, variable.grid
        self.arguments, self.keywords = list(arguments), dict(keywords)
        self.is_dynamos = tracer is not None
        self.is_exported = self.is_dynamos and tracer.output.export
        self._hopifier, self._variable, self._tracer = hopifier, variable, tracer

    def example_of(self, value: Any) -> Any:
        """A fake tensor, a symbol or a constant. Raises TypeError for anything else, such as a descriptor."""
        if not self.is_dynamos:
            return value
        if (value := value.realize()).is_python_constant():
            return value.as_python_constant()
        if value.is_tensor() or value.is_symnode_like():
            return value.as_proxy().node.meta["example_value"]
        if type(value) is type(self._variable):
            return value.kernel
        raise TypeError(f"a graph's operator cannot take a {value.python_type_name()}")

    def result_of(self, function: Callable[..., object], values: Mapping[str, object]) -> Any:
        """An example of `function(values)`. Dynamo traces it, and so guards on all that it reads."""
        return self.example_of(
            self._hopifier.call_user_defined_fn(function, [dict(values)], {}, self._tracer, self._variable)
        )

    def in_graph(self, value: Any) -> object:
        return value.as_proxy()

    def grid_for(self, values: Mapping[str, object]) -> Sequence[object]:
        """As the graph holds it. `values` may have constants among the launch's own."""
        hopifier, grid = self._hopifier, self.grid
        if hopifier.is_callable(grid):
            grid = hopifier.call_grid(grid, dict(values), self._tracer)
        return hopifier.check_grid(grid)

    def as_operator(self, operator: object, *arguments: object) -> object:
        """Adds a call with no result to Dynamo's graph."""
        _watch_results(type(self._variable))
        _launched_in(self._tracer).add(id(self.kernel))
        self._tracer.output.create_proxy("call_function", operator, arguments, {})
        return importlib.import_module("torch._dynamo.variables").ConstantVariable.create(None)

    def as_torchs(self, kernel: object, keywords: Mapping[str, object]) -> object:
        """Leaves the launch to torch, with this kernel and these keywords."""
        with _left_to_torch():
            variable = type(self._variable)(kernel=kernel, kernel_idx=None, grid=self.grid)
            variable.kernel_source = getattr(self._variable, "kernel_source", None)
            return self._hopifier.call_triton_kernel(variable, self.arguments, dict(keywords), self._tracer)

    def break_graph(self, reason: str) -> None:
        self._hopifier.raise_unsupported(reason)


def intercept(is_ours: Callable[[Any], bool], handler: Callable[[TracedLaunch], object]) -> None:
    """From now on `handler` gets the traced launches of the kernels that are ours. Call it once."""
    hopifier = importlib.import_module("torch._higher_order_ops.triton_kernel_wrap").TritonHOPifier
    init_variable, call_triton_kernel = hopifier.init_variable, hopifier.call_triton_kernel

    def init(self: Any, variable: Any, kernel: Any, kernel_idx: int | None, grid: object) -> None:
        """torch refuses an autotuner with hooks here, before it has seen a launch."""
        if _is_torchs.get() or not is_ours(kernel):
            init_variable(self, variable, kernel, kernel_idx, grid)
        else:
            variable.kernel, variable.kernel_idx, variable.grid = kernel, None, grid

    def call(self: Any, variable: Any, args: Sequence[Any], kwargs: dict[str, Any], tx: Any) -> object:
        if _is_torchs.get() or variable.grid is None:
            return call_triton_kernel(self, variable, args, kwargs, tx)
        launch = TracedLaunch(self, variable, args, kwargs, tx)
        if is_ours(variable.kernel):
            return handler(launch)
        if variable.kernel_idx is None:  # It has been released since.
            return launch.as_torchs(variable.kernel, kwargs)
        with _left_to_torch():
            return call_triton_kernel(self, variable, args, kwargs, tx)

    hopifier.init_variable, hopifier.call_triton_kernel = init, call


@contextlib.contextmanager
def _left_to_torch() -> Iterator[None]:
    """torch makes autotuners of its own on the way, which must not be intercepted in their turn."""
    was_torchs = _is_torchs.set(True)
    try:
        yield
    finally:
        _is_torchs.reset(was_torchs)


def _launched_in(tracer: Any) -> set[int]:
    """The `id` of each kernel that an operator launches in the graph that Dynamo is building."""
    return vars(tracer.output).setdefault("tconv_kernels", set())


def _watch_results(variable_class: Any) -> None:
    """Dynamo reads an attribute as it is before the graph runs. So one that a launch sets ends the graph."""
    name = "tp_getattro_impl" if hasattr(variable_class, "tp_getattro_impl") else "var_getattr"
    if (stock := getattr(variable_class, name)).__module__ == __name__:
        return

    def attribute(self: Any, tx: Any, name: str) -> object:
        if name in _RESULTS and id(self.kernel) in _launched_in(tx):
            hopifier = sys.modules[type(self).__module__].dynamo_triton_hopifier_singleton
            hopifier.raise_unsupported(f"the kernel's {name} is known only once its launch has run")
        return stock(self, tx, name)

    setattr(variable_class, name, attribute)


def is_dynamos_own(error: BaseException) -> bool:
    """Such an error asks for a graph break or a new trace, so it must reach Dynamo."""
    return type(error).__module__ == "torch._dynamo.exc"


def guarded(value: Any) -> Any:
    """A symbol's present value, for which alone the graph then holds."""
    if not isinstance(value, SYMBOLS):
        return value
    return importlib.import_module("torch.fx.experimental.symbolic_shapes").guard_scalar(value)


def hint_of(value: Any) -> Any:
    """A symbol's present value, with no guard. One that depends on a tensor's values counts as 2."""
    if not isinstance(value, SYMBOLS):
        return value
    return 2 if value.node.hint is None else value.node.pytype(value.node.hint)
