"""A tiny network that maps each element of one tensor, in ops that every NPU has."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from tilewise.npu.quantize.calibration import Calibration, Observed
from tilewise.npu.quantize.grids import Floats, Grid
from tilewise.npu.quantize.simulation import Operation, Quantizer, evaluate
from tilewise.targets.target import Scheme

# Points simulated at once, so that a wide network over 65,536 codes stays small in memory.
_BATCH = 4096
# A node's fixed overhead, as the number of values per element that would take as long to write.
_NODE_OVERHEAD = 1
# And a Conv's: its block of zeros is multiplied too, and it may need the tensor reshaped.
_CONV_OVERHEAD = 4


@dataclass(frozen=True, eq=False)
class Layer:
    """An ONNX op on earlier layers, which stands for the whole network that ends in it.

    A layer holds `width` values for each element of the input. Conv is 1 by 1, and its constants
    are the weights (outputs by inputs) and the bias; every other constant is a scalar.
    """

    op: str
    inputs: tuple[Layer, ...] = ()
    constants: tuple[Floats, ...] = ()
    width: int = 1

    def network(self) -> list[Layer]:
        """Every layer but the input, each after those that it reads."""
        ordered: dict[Layer, None] = {}

        def visit(layer: Layer) -> None:
            if layer is not INPUT and layer not in ordered:
                for source in layer.inputs:
                    visit(source)
                ordered[layer] = None

        visit(self)
        return list(ordered)

    def is_clipped_convolution(self) -> bool:
        """Whether this is a Clip that a toolchain may fuse with the Conv before it."""
        return self.op == "Clip" and self.inputs[0].op == "Conv"

    def values_written(self, scheme: Scheme) -> int:
        """By the whole network, for each element of its input."""
        fuses = scheme.fuses_conv_clip
        return sum(it.width for it in self.network() if not (fuses and it.is_clipped_convolution()))

    @property
    def is_affine(self) -> bool:
        return self.op in ("Add", "Mul") and bool(self.constants)

    def cost(self, scheme: Scheme) -> int:
        """One number to rank by. Element-wise work on an NPU is bound by memory traffic.

        A scale and the shift after it are one layer. A wide tensor costs its Convs' work as well.
        """
        layers = self.network()
        joined = sum(it.is_affine and it.inputs[0].is_affine for it in layers)
        convolved = sum(it.inputs[0].width + _CONV_OVERHEAD for it in layers if it.op == "Conv")
        nodes = _NODE_OVERHEAD * (len(layers) - joined)
        return self.values_written(scheme) - joined + convolved + nodes


INPUT = Layer("Input")


@dataclass(frozen=True)
class Candidate:
    """A network, and the name of the idea behind it."""

    strategy: str
    output: Layer


def apply(op: str, *operands: Layer | float) -> Layer:
    """An element-wise op. Its constants come after its layers."""
    layers = tuple(operand for operand in operands if isinstance(operand, Layer))
    constants = tuple(
        np.asarray(operand, np.float64) for operand in operands if not isinstance(operand, Layer)
    )
    return Layer(op, layers, constants, layers[0].width)


def shift(x: Layer, offset: float) -> Layer:
    return apply("Add", x, offset) if offset else x


def affine(x: Layer, scale: float, offset: float) -> Layer:
    """In this order, Rockchip makes one layer of the two."""
    return shift(x if scale == 1 else apply("Mul", x, scale), offset)


def spread(x: Layer, weights: ArrayLike, biases: ArrayLike) -> Layer:
    """weights[i] * x + biases[i], in a channel of its own for each i."""
    column = np.asarray(weights, np.float64)[:, None]
    return Layer("Conv", (x,), (column, np.asarray(biases, np.float64)), len(column))


def weighted_sum(x: Layer, weights: ArrayLike, bias: float) -> Layer:
    """The channels of x, summed into one."""
    row = np.asarray(weights, np.float64)[None, :]
    return Layer("Conv", (x,), (row, np.array([bias], np.float64)))


def run_float(output: Layer, x: Floats, storage: str) -> Floats:
    """The results in the model's own float type."""
    return calibrate(output, x, storage, np.zeros(len(x), bool))[0]


def calibrate(
    output: Layer, x: Floats, storage: str, counted: np.ndarray
) -> tuple[Floats, Calibration[Layer]]:
    """The results in the model's own float type, and each layer's range at the `counted` points."""
    operations, calibration, results = _operations(output, storage), Calibration[Layer](), []
    for batch in _batches(x):
        values = evaluate(operations, {INPUT: x[batch, None]}, lambda _, y: _stored(y, storage))
        for layer, y in values.items():
            calibration.observe(layer, y[counted[batch]])
        results.append(values[output][:, 0])
    return np.concatenate(results), calibration


def run_quantized(
    output: Layer,
    x: Floats,
    input_grid: Grid,
    calibration: Mapping[Layer, Observed],
    scheme: Scheme,
    storage: str,
) -> tuple[Floats, Floats]:
    """The results before and after their own last rounding, with every other tensor rounded."""
    quantizer = Quantizer(scheme, calibration, _operations(output, storage), {INPUT: input_grid})
    output_grid = quantizer.grids.pop(output)
    batches = [quantizer.run({INPUT: x[batch, None]})[output][:, 0] for batch in _batches(x)]
    result = np.concatenate(batches)
    return result, output_grid.snap(result)


def _batches(x: Floats) -> Iterator[slice]:
    return (slice(start, start + _BATCH) for start in range(0, len(x), _BATCH))


def _operations(output: Layer, storage: str) -> list[Operation[Layer]]:
    return [
        Operation(it.op, it.inputs, it, _OPS[it.op], [_stored(c, storage) for c in it.constants])
        for it in output.network()
    ]


def _stored(values: Floats, storage: str) -> Floats:
    with np.errstate(over="ignore"):
        return values.astype(storage, copy=False).astype(np.float32, copy=False)


def _convolve(x: Floats, weights: Floats, bias: Floats) -> Floats:
    # With one input it is an outer product, which BLAS is slow at.
    return (x * weights.T if x.shape[1] == 1 else x @ weights.T) + bias


def _erf(x: Floats) -> Floats:
    from scipy.special import erf  # Slow to import, and only fitting needs it.

    return np.asarray(erf(x))


# The curves that a search may use, where the chip has them. HardSwish would add little to Gelu, and
# Rockchip reshapes around it unless the tensor is 4-D.
ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {
    "Elu": lambda x: np.where(x < 0, np.expm1(np.minimum(x, 0)), x),
    "Tanh": np.tanh,
    "Sigmoid": lambda x: 0.5 + 0.5 * np.tanh(0.5 * x),
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Gelu": lambda x: 0.5 * x * (1 + _erf(x * 0.5**0.5)),
    "Mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "Erf": _erf,
    "Atan": np.arctan,
}

_OPS: dict[str, Callable[..., Floats]] = {
    **ACTIVATIONS,
    "Abs": np.abs,
    "Add": np.add,
    "Clip": np.clip,
    "Conv": _convolve,
    "Mul": np.multiply,
    "Sub": np.subtract,
}
