"""A tiny network that maps each element of one tensor, in ops that every NPU has."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from tilewise.quantization.schemes import Floats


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


def spread(x: Layer, weights: ArrayLike, biases: ArrayLike) -> Layer:
    """weights[i] * x + biases[i], in a channel of its own for each i."""
    column = np.asarray(weights, np.float64)[:, None]
    return Layer("Conv", (x,), (column, np.asarray(biases, np.float64)), len(column))


def weighted_sum(x: Layer, weights: ArrayLike, bias: float) -> Layer:
    """The channels of x, summed into one."""
    row = np.asarray(weights, np.float64)[None, :]
    return Layer("Conv", (x,), (row, np.array([bias], np.float64)))


def total(terms: Sequence[Layer]) -> Layer:
    """A balanced sum, so that few partial sums have the full range and its coarse rounding."""
    if len(terms) == 1:
        return terms[0]
    middle = len(terms) // 2
    return apply("Add", total(terms[:middle]), total(terms[middle:]))
