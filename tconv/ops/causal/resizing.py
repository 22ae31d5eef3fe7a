"""The record of a call of `tconv.causal` at another batch size or length."""

from tconv.launch.sizes import Shape
from tconv.ops.causal.layer import CausalLayer, read
from tconv.runtime import fields
from tconv.runtime.fields import Record


def resized(record: Record, layer: CausalLayer, shape: Shape) -> Record:
    """Each view changes with its tensor's shape."""
    strides = fields.resized_strides(record, "input_strides", layer.input_shape, shape)
    new, changes = {**record, "input": shape, **strides}, record.get("tensors", {})
    if not any("strides" in change for change in changes.values()):
        return new
    dense = read(new | {"tensors": {name: {} for name in changes}})
    before, after = ({spec.name: spec.shape for spec in each.given} for each in (layer, dense))
    return new | {
        "tensors": {
            name: change | fields.resized_strides(change, "strides", before[name], after[name])
            for name, change in changes.items()
        }
    }
