"""Write an approximation as ONNX nodes, for a tensor of any shape."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import DTypeLike

from tilewise.npu.check.arguments import at_rank
from tilewise.npu.fitting.network import ACTIVATIONS, INPUT, Layer
from tilewise.npu.graph.builder import NodeBuilder
from tilewise.npu.legalize.exact.identities import Identities, fuses_gelu
from tilewise.npu.quantize.grids import Floats
from tilewise.targets.deployment import Deployment

# A block-diagonal Conv is one layer on an NPU, but its weights grow with the square of its
# channels. So many channels come in blocks.
_MAX_UNGROUPED, _MAX_BLOCK = 64, 32

# What a fit may insert, for a build config that gives ops types of their own.
FITTING_OPS = ("Conv", "Clip", "Add", "Mul", "Abs", *ACTIVATIONS)

# A size is None where it is not fixed.
Sizes = Sequence[int | None]


@dataclass(frozen=True)
class ConvLayout:
    """How the elements meet the Convs: in `channels`, of which `block` form one group.

    A 3-D or 4-D map keeps its own channels. Any other tensor is `reshaped` to a map with one.
    Where a toolchain would split groups into layers, a map is reshaped to one block instead.
    """

    sizes: Sizes
    channels: int = 1
    block: int = 1
    reshaped: bool = False

    @property
    def spatial_axes(self) -> int:
        return 2 if self.reshaped else len(self.sizes) - 2


def offered_ops(
    deployment: Deployment, opset: int, dtype: DTypeLike, rank: int
) -> Callable[[str], bool]:
    """Which ops a network may use, on a tensor of this rank. For a Conv it is reshaped."""

    def offers(op: str) -> bool:
        if op != "Conv" and deployment.runs(op) and deployment.judge(op, at_rank(rank)).is_problem:
            return False
        is_native = onnx.defs.has(op, opset) and deployment.runs(op)
        return is_native or (
            op == "Gelu" and not deployment.avoids(op) and fuses_gelu(deployment, dtype)
        )

    return offers


def choose_layout(
    value: ir.Value, seen: Sequence[int], network: Layer, deployment: Deployment
) -> ConvLayout:
    """`seen` is a shape that the value had on the calibration data."""
    sizes: list[int | None] = [None] * len(seen)
    if value.shape is not None and len(value.shape) == len(seen):
        sizes = [
            size if size == declared else None
            for declared, size in zip(value.shape, seen, strict=True)
        ]
    if all(layer.op != "Conv" for layer in network.network()):
        return ConvLayout(sizes)
    channels = sizes[1] if len(sizes) in (3, 4) else None
    if channels is None:
        return ConvLayout(sizes, reshaped=True)
    if channels <= _MAX_UNGROUPED:
        return ConvLayout(sizes, channels, block=channels)
    block = max(size for size in range(1, _MAX_BLOCK + 1) if channels % size == 0)
    if deployment.target.rates.splits_groups:
        return ConvLayout(sizes, block, block, reshaped=True)
    return ConvLayout(sizes, channels, block)


def multiply_adds(network: Layer, layout: ConvLayout) -> int:
    """For each element, the zeros of block-diagonal weights included."""
    return sum(
        layer.constants[0].size * layout.block if layer.op == "Conv" else layer.width
        for layer in network.network()
        if layer.op in ("Conv", "Mul")
    )


def emit(identities: Identities, network: Layer, source: ir.Value, layout: ConvLayout) -> ir.Value:
    """Add the network's nodes to the identities's, and return its result."""
    assert source.dtype is not None
    build, dtype = identities.build, source.dtype.numpy()
    start, restore = _as_map(build, source, layout) if layout.reshaped else (source, None)
    values, start.type = {INPUT: start}, source.type
    for layer in network.network():
        inputs = [values[operand] for operand in layer.inputs]
        if layer.op == "Clip":
            low, high = map(float, layer.constants)
            values[layer] = build.clip(inputs[0], low, high, dtype)
        elif layer.op == "Conv":
            constants = [build.constant(array, dtype) for array in _per_channel(layer, layout)]
            values[layer] = build.op(
                "Conv",
                *inputs,
                *constants,
                group=layout.channels // layout.block,
                kernel_shape=[1] * layout.spatial_axes,
                strides=[1] * layout.spatial_axes,
                dilations=[1] * layout.spatial_axes,
                pads=[0, 0] * layout.spatial_axes,
            )
        elif layer.op == "Gelu":
            identities.respell_gelu(inputs[0])
            values[layer] = build.nodes[-1].outputs[0]
        else:
            constants = [build.constant(constant, dtype) for constant in layer.constants]
            values[layer] = build.op(layer.op, *inputs, *constants)
        values[layer].type = source.type
    result = restore(values[network]) if restore else values[network]
    result.type = source.type
    return result


def _per_channel(conv: Layer, layout: ConvLayout) -> tuple[Floats, Floats]:
    """The weights and bias that do to each channel what the layer does to one."""
    weights, bias = conv.constants
    block = np.kron(np.eye(layout.block), weights) + 0.0  # Adding zero turns -0.0 into 0.0.
    groups = np.tile(block, (layout.channels // layout.block, 1))
    return groups.reshape(groups.shape + (1,) * layout.spatial_axes), np.tile(bias, layout.channels)


def _as_map(
    build: NodeBuilder, x: ir.Value, layout: ConvLayout
) -> tuple[ir.Value, Callable[[ir.Value], ir.Value]]:
    """x as (batch, channels, height, width), and the way back to its own shape."""
    sizes, channels = layout.sizes, layout.channels
    batch, *rest = sizes if len(sizes) > 1 else (1, *sizes)
    unknown = rest.count(None)
    if len(sizes) == 3 and unknown == 2:
        return build.along("Unsqueeze", x, [1]), lambda y: build.along("Squeeze", y, [1])

    # In a Reshape, 0 keeps a size and -1 takes what is left.
    width = rest[-1] if rest else 1
    height = None if None in rest[:-1] else math.prod(it or 1 for it in rest[:-1]) // channels
    if height is None and width is None:
        height = 1
    as_map = build.reshape(x, [batch or 0, channels, height or -1, width or -1])
    if unknown > 1:
        return as_map, lambda y: build.op("Reshape", y, build.op("Shape", x))
    own = [batch or 0] * (len(sizes) > 1) + [size or -1 for size in rest]
    return as_map, lambda y: build.reshape(y, own)
