"""A kernel's launch in a trace, where Inductor would choose a config by itself and check none.

torch.compile gets an operator that picks the config as eager code does. An exported program and a
`triton_op` must hold the kernel itself, so they get the stored winner as its only config.
"""

import functools
import traceback
from collections.abc import Mapping

import triton

from tconv import dynamo_api, settings, torch_api, triton_tracing
from tconv.cache.store import digest, open_store
from tconv.ops.user_kernel import graph_operator, widening
from tconv.ops.user_kernel.examples import Examples
from tconv.ops.user_kernel.graph_site import Finder, Site
from tconv.ops.user_kernel.sample import reason_of
from tconv.ops.user_kernel.selection import Selection
from tconv.triton_tracing import TracedLaunch

_finders: list[Finder] = []


@functools.cache
def take_over(finder: Finder) -> None:
    if not _finders:
        triton_tracing.intercept(lambda kernel: _selection_of(kernel, {}) is not None, _trace)
    _finders.append(finder)


def _selection_of(kernel: object, keywords: Mapping[str, object]) -> Selection | None:
    return next(filter(None, (finder(kernel, keywords) for finder in _finders)), None)


def _trace(launch: TracedLaunch) -> object:
    if not (launch.is_dynamos or torch_api.is_in_tracing_mode()):  # `wrap_triton`, in eager code.
        launch.kernel[launch.grid](*launch.arguments, **launch.keywords)
        return None
    selection, config, obstacle = _selection_of(launch.kernel, {}), None, "it has no entry"
    assert selection
    has_hooks = any(config.pre_hook for config in selection.autotuner.configs)
    is_compiled = launch.is_dynamos and not launch.is_exported
    may_break = is_compiled and dynamo_api.may_break_graph()
    if not (selection.has_choice() or (is_compiled and (has_hooks or selection.has_trial_hooks))):
        return launch.as_torchs(launch.kernel, launch.keywords)
    site = None
    try:
        examples = Examples(launch)
        if is_compiled:
            site = Site.of(_selection_of, examples, is_careful=bool(may_break))
        else:
            selection = _selection_of(launch.kernel, examples.keywords) or selection
            config = _stored_winner(selection, examples)
    except Exception as error:  # Pruners and heuristics are the user's, and may need real tensors.
        if triton_tracing.is_dynamos_own(error):
            raise
        obstacle = reason_of(error)
    if site:
        return graph_operator.add(site, launch, examples)
    if may_break and not (len(selection.autotuner.configs) == 1 and selection.is_adopted):
        launch.break_graph(f"{selection.spec().name} is launched outside the graph: {obstacle}")
    if config is None and len(selection.autotuner.configs) > 1:
        config = _unchecked(selection, obstacle)
    if config is None:
        return launch.as_torchs(launch.kernel, launch.keywords)
    selection.autotuner.best_config = config
    alone = triton.autotune([config], key=[])(selection.autotuner.fn)
    return launch.as_torchs(alone, selection.own_keywords(launch.keywords))


def _stored_winner(selection: Selection, examples: Examples) -> triton.Config | None:
    options = settings.current()
    # A `triton_op`'s stored graph is found without a trace of its body, or of its derivative's.
    entries = open_store(options.cache).of_kernels()
    winners = sorted(repr((entry.device, entry.key, entry.config)) for entry in entries)
    dynamo_api.key_stored_graphs_by("tconv's winners", digest(winners))
    configs = examples.configs_of(selection)
    with torch_api.without_dispatch_modes():
        arguments, keywords = examples.stand_ins()
        call = selection.call((1,), arguments, selection.own_keywords(keywords), configs)
        wider = (
            None if examples.is_dynamic else widening.stored(call.wider_key, configs, call.binary_of, options)
        )
        if wider:
            return wider[0]
        winner = selection.chooser(call, kernel_call := call.for_trials(), options).stored()
    return configs[kernel_call.candidates.index(winner)] if winner else None


def _unchecked(selection: Selection, obstacle: str) -> triton.Config | None:
    """None leaves the choice to Inductor, which tells no one. So code that asks gets a fixed config."""
    callers = (frame for frame, _ in traceback.walk_stack(None) if frame.f_globals is not globals())
    is_asked = any("best_config" in frame.f_code.co_names for frame in callers)
    chooser = "its first config serves" if is_asked else "Inductor times its configs"
    selection.warn(
        "graph",
        f"{selection.spec().name} is traced into a graph, where {chooser} and tconv checks none: {obstacle}. "
        "Run one eager step first, or launch it inside a torch.library.custom_op",
    )
    return selection.autotuner.configs[0] if is_asked else None
