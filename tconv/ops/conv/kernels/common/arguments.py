"""The scopes of the convolutions' families, and the arguments that their kernels have in common."""

from tconv.launch.family import Scope
from tconv.ops.conv.kernels.common.epilogue import epilogue_of
from tconv.ops.conv.kernels.common.indexing import Indexer, View
from tconv.ops.conv.problem import ConvProblem

DATA_PASSES = Scope(("fprop", "dgrad"), frozenset({"bias", "activation"}))
WEIGHT_PASS = Scope(("wgrad",), frozenset({"bias"}))


def tensors_of(problem: ConvProblem) -> dict[str, object]:
    """For wgrad, its two operands. For the others, the result and the epilogue too."""
    first, second, result = map(problem.tensor, problem.roles)
    if problem.kind == "wgrad":
        return {"x": first, "y": second}
    return {"source": first, "weight": second, "epilogue": epilogue_of(problem), "result": result}


def views_of(indexer: Indexer) -> dict[str, View]:
    """Those of `tensors_of`, with no promise of aligned rows."""
    first, second, result = map(indexer.view, indexer.problem.roles)
    if indexer.problem.kind == "wgrad":
        return {"x_view": first, "y_view": second}
    return {"source_view": first, "weight_view": second, "result_view": result}
