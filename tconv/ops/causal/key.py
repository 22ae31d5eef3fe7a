"""What the passes of short filters are filed under: the key of the plain layer that is most like them."""

from tconv.cache.key import register
from tconv.launch.tensors import dtype_name
from tconv.ops.causal.problem import BACKWARD, CAUSAL, STATES, UPDATE, CausalProblem
from tconv.ops.conv.key import ConvKey

OPERATIONS = {CAUSAL: "causal", BACKWARD: "causal", UPDATE: "causal_update", STATES: "causal_states"}
"""What workloads call the layer of each kind of pass."""

# Each of these changes what a kernel does.
_OPTIONAL = ("seq_idx", "cu_seqlens", "initial", "final", "dfinal", "cache_seqlens", "state_indices")


class CausalKey(ConvKey):
    """That of a call of `tconv.causal`. A plain layer's one-pass backward shares its label, and so lends."""

    __slots__ = ()

    @property
    def layer_name(self) -> str:
        identity = self.identity
        return f"{OPERATIONS.get(self.kind, 'causal')}_c{identity.x_channels}_k{identity.kernel[0]}"

    @property
    def pass_name(self) -> str:
        return BACKWARD if self.kind == BACKWARD else "forward"


register("causal", CausalKey)


def key_of(problem: CausalProblem) -> ConvKey:
    identity, bucket = ConvKey.of(problem.layer)
    if problem.spec:
        return ConvKey(identity._replace(kind=problem.kind), bucket)
    steps = ["causal", *[identity.epilogue] * (identity.epilogue != "none"), *filter(problem.get, _OPTIONAL)]
    others = (spec for name in ("weight", "state") if (spec := problem.get(name)))
    steps += [f"{dtype_name(spec.dtype)}_{spec.name}" for spec in others if spec.dtype != problem.dtype]
    return CausalKey(identity._replace(kind=problem.kind, epilogue="+".join(steps)), bucket)
