"""Run a graph in float, or as a chip would once its toolchain has quantized it."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import Generic

import numpy as np

from tilewise.ir.dtypes import Array
from tilewise.npu.quantize.calibration import Observed, Tensor
from tilewise.npu.quantize.grids import Grid
from tilewise.npu.quantize.schemes import activation_grid, round_convolution, tensor_grid
from tilewise.targets.target import Scheme


@dataclass(frozen=True)
class Operation(Generic[Tensor]):
    """An ONNX op in a simulated graph. `compute` takes its inputs' values, then its constants.

    A Conv's constants are its weights, as outputs by inputs, and its bias.
    """

    op: str
    inputs: Sequence[Tensor]
    output: Tensor
    compute: Callable[..., Array]
    constants: Sequence[Array] = ()


def evaluate(
    operations: Iterable[Operation[Tensor]],
    inputs: Mapping[Tensor, Array],
    visit: Callable[[Tensor, Array], Array] = lambda _, values: values,
) -> dict[Tensor, Array]:
    """Every tensor's values. `visit` sees each as it is made, and returns those to go on with."""
    with np.errstate(all="ignore"):
        values = {tensor: visit(tensor, array) for tensor, array in inputs.items()}
        for each in operations:
            result = each.compute(*(values[tensor] for tensor in each.inputs), *each.constants)
            values[each.output] = visit(each.output, result)
    return values


class Quantizer(Generic[Tensor]):
    """What a toolchain makes of a calibrated graph. A tensor that has no grid is not rounded."""

    def __init__(
        self,
        scheme: Scheme,
        calibration: Mapping[Tensor, Observed],
        operations: Sequence[Operation[Tensor]] = (),
        fixed_grids: Mapping[Tensor, Grid] | None = None,
    ) -> None:
        self._scheme = scheme
        ops = {operation.output: operation.op for operation in operations}
        self.grids = {
            tensor: tensor_grid(scheme, seen.range, ops.get(tensor, ""))
            for tensor, seen in calibration.items()
        }
        self.grids.update(fixed_grids or {})
        self._operations = [replace(each, constants=self._constants(each)) for each in operations]
        if scheme.fuses_conv_clip:
            reads = Counter(tensor for each in operations for tensor in each.inputs)
            clipped = {
                e.inputs[0] for e in operations if e.op == "Clip" and reads[e.inputs[0]] == 1
            }
            for fused in clipped.intersection(e.output for e in operations if e.op == "Conv"):
                self.grids.pop(fused, None)

    def run(self, inputs: Mapping[Tensor, Array]) -> dict[Tensor, Array]:
        """Every tensor's values on the chip."""
        return evaluate(self._operations, inputs, self._round)

    def _round(self, tensor: Tensor, values: Array) -> Array:
        return self.grids[tensor].snap(values) if tensor in self.grids else values

    def _constants(self, operation: Operation[Tensor]) -> Sequence[Array]:
        constants = [constant.astype(np.float64) for constant in operation.constants]
        if operation.op == "Conv":
            weights, bias = constants
            return round_convolution(weights, bias, self._scheme, self.grids[operation.inputs[0]])
        # A scalar is the end of its own range, so an integer grid holds it exactly.
        return [activation_grid(self._scheme, c.min(), c.max()).snap(c) for c in constants]


def largest_error(got: Array, true: Array, span: float, where: Array | EllipsisType = ...) -> float:
    """The largest distance between the two, as a fraction of `span`."""
    with np.errstate(invalid="ignore"):
        return float(np.abs(got - true)[where].max(initial=0) / span)
