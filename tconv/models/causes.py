"""Why PyTorch served a call that no cache entry decided, and what would have tconv serve it."""

from tconv import dynamo_api, torch_api
from tconv.causal import installing
from tconv.graphs.backend import compile_graph
from tconv.models.conversion import is_ours, obstacle
from tconv.models.paths import Place

NOT_CONVERTED = "not converted; tconv.convert takes it"
IN_A_GRAPH = (
    "a compiled graph runs PyTorch's own operator, which tconv.enable does not reach; "
    'torch.compile(backend="tconv") takes it'
)
OUTDATED_GRAPH = "the graph was compiled while the cache left it to PyTorch; call torch.compiler.reset()"
TORCHS_OWN_CALL = "within a checkpoint, forward-mode differentiation is left to PyTorch"
_LEFT_BY_THE_BACKEND = (
    "tconv's compiler has not taken it: it lies outside every graph, as after a graph break in a loop, "
    "or that compiler has left its graph or its tensors to torch; tconv.convert reaches a layer there"
)
_CAUSAL = "the model's own causal filter; tconv.causal.install() serves it, and tconv.enable() reaches it too"
_FUNCTION = "a call of torch's function; tconv.enable() reaches it"


def why_unreached(place: Place) -> str | None:
    """None if the call has reached tconv, or if tconv has put PyTorch's operator into its compiled graph."""
    call, module = place.call, place.module
    if call.route == "tconv" or call.is_matched:
        return None
    # A converted layer leaves fake tensors to torch's function.
    if (call.route == "operator" or not call.has_data) and module is not None and is_ours(module):
        return None
    rank = len(call.layers[0].input_shape) - 2 if call.layers else None
    if rank == 1 and any(map(installing.would_serve, _owners(place))):
        return _CAUSAL
    if call.is_matched is False or any(
        dynamo_api.is_compiled_by(each, compile_graph) for each in place.callers
    ):
        return _LEFT_BY_THE_BACKEND
    if call.route == "operator":
        return IN_A_GRAPH
    if not (isinstance(module, torch_api.convolution_classes()) and module is place.callers[0]):
        return _FUNCTION
    if is_ours(module):
        return "a tool has replaced torch's function or method, and so gets the call"
    return _FUNCTION if obstacle(module) else NOT_CONVERTED


def _owners(place: Place) -> list[object]:
    """The modules that may hold the call's code: its callers, and in a compiled graph its layer's parent."""
    below = place.callers[0].modules() if place.callers else ()
    parents = [module for module in below if any(child is place.module for child in module.children())]
    return [*place.callers[:2], *parents]
