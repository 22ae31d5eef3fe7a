"""A 1x1 layer with its norms, as the tuner and the check see it. Importing this imports Triton."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tconv.ops.conv import blocks, names
from tconv.ops.conv_norm.problem import BATCH
from tconv.ops.conv_norm.task import ConvNormTask
from tconv.ops.pointwise import kernels
from tconv.tuning.check import TF32_TOLERANCE, TOLERANCES
from tconv.tuning.family_task import ByName
from tconv.tuning.task import Expected, Inputs, Run

_ROUNDS = 7


@dataclasses.dataclass(frozen=True)
class PointwiseTask(ConvNormTask):
    FAMILIES = kernels.FAMILIES

    @property
    def layer_name(self) -> str:
        return names.layer_name(self.problem.spec, "pointwise")

    def tolerance(self, run: Run, dtype: torch.dtype) -> float:
        """Where dy is rounded for the dot, a few of its cells may have been rounded the other way."""
        layer = self.problem.layer
        if layer.tf32:
            return TF32_TOLERANCE
        return TOLERANCES[layer.dtype if self.problem.fusion.after == BATCH else dtype]

    @property
    def moments_share(self) -> float:
        return TF32_TOLERANCE if self.problem.layer.tf32 else super().moments_share

    def as_operand(self, values: Tensor) -> Tensor:
        return values.to(self.problem.layer.dtype).double()

    def expected(self, inputs: Inputs) -> Iterable[Expected]:
        """In float64, a few rows of a few samples at a time."""
        given, problem, geometry = self.by_name(inputs), self.problem, self.problem.geometry
        (height, width), name = geometry.x_size, "y" if problem.is_forward else "dx"
        rows = max(blocks.MOST_ELEMENTS // (4 * width * max(geometry.x_channels, geometry.y_channels)), 1)
        samples, totals = max(rows // height, 1), dict[str, Tensor]()
        for sample, row in itertools.product(range(0, geometry.batch, samples), range(0, height, rows)):
            cells = (slice(sample, sample + samples), slice(None), slice(row, row + rows))
            slices = {"gate": cells[:1]} | dict.fromkeys(("x", "y", "dy"), cells)
            part = {key: tensor[slices.get(key, ())].double() for key, tensor in given.items()}
            batch, _, *size = part["x"].shape
            smaller = geometry._replace(batch=batch, x_size=tuple(size), y_size=tuple(size))
            results = self.results_of(problem.spec._replace(geometry=smaller), part)
            yield Expected(name, results.pop(name), cells)
            if "mean" in results:
                share, mean = batch * size[0] / (geometry.batch * height), results["mean"]
                results = {"mean": share * mean, "variance": share * (results["variance"] + mean * mean)}
            totals = {key: values + totals.get(key, 0) for key, values in results.items()}
        if "mean" in totals:
            totals["variance"] -= totals["mean"] ** 2
        for key, values in totals.items():
            yield Expected(key, values, share=self.moments_share if problem.is_forward else None)

    def torchs_layer(self, given: ByName) -> Callable[[Tensor, Any], Any]:
        """The faster of cuDNN's convolution and cuBLAS's product, since Inductor may take either."""
        matrix = given["w"].flatten(1)

        def as_products(x: Tensor, dy: Any) -> Any:
            if dy is None:
                return F.linear(_rows_of(x), matrix, given.get("bias"))
            return _rows_of(dy) @ matrix, _rows_of(dy).T @ _rows_of(x)

        ways, x, dy = [super().torchs_layer(given), as_products], given["x"], given.get("dy")
        if not x.is_cuda:
            return ways[0]
        times = self.time([lambda: ways[0](x, dy), lambda: ways[1](x, dy)], x.device, _ROUNDS)
        return ways[times[1].median < times[0].median]


def _rows_of(tensor: Tensor) -> Tensor:
    return tensor.movedim(1, -1).flatten(0, -2)
