"""Attributes and inputs that change nothing on a node, so that no limit holds them against it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from tilewise.npu.graph.constants import constant_value
from tilewise.npu.graph.values import sizes_of

_WINDOWED = ("Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool")
_USUAL_ACTIVATIONS = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"]}

_Attributes = Mapping[str, Any]
_Inputs = Mapping[str, ir.Value]


def without_effect(node: ir.Node, attributes: _Attributes, inputs: _Inputs) -> Iterator[str]:
    """The names of those that could be left out, or set to anything, for the same result."""
    op, shape = node.op_type, sizes_of(next(iter(node.inputs), None))
    if op in _WINDOWED:
        yield from _of_window(node, attributes, inputs)
    elif op == "Resize":
        yield from _of_resize(attributes, shape, sizes_of(node.outputs[0]))
    elif op in _USUAL_ACTIVATIONS:
        yield from _of_recurrent(_USUAL_ACTIVATIONS[op], attributes, inputs, shape)
    elif op == "Pad":
        yield from _of_pad(inputs, shape)
    elif op == "Gemm" and ("C" not in inputs or _is_all(inputs["C"], 0)):
        yield "beta"
    elif op == "DepthToSpace" and (attributes.get("blocksize") == 1 or _has_one_channel(node)):
        yield "mode"
    elif op == "LayerNormalization" and shape and set(shape[attributes["axis"] : -1]) == {1}:
        yield "axis"
    elif op.startswith("Reduce") and (axes := sizes_of(inputs.get("axes"))) and axes != [0]:
        yield "noop_with_empty_axes"


def _is_all(value: ir.Value | None, number: int | None) -> bool:
    array = constant_value(value)
    return array is not None and bool(np.all(array == number))


def _has_one_channel(node: ir.Node) -> bool:
    return sizes_of(node.outputs[0])[1:2] == [1]


def _of_window(node: ir.Node, attributes: _Attributes, inputs: _Inputs) -> Iterator[str]:
    kernel = attributes.get("kernel_shape") or sizes_of(inputs.get("W"))[2:]
    ones = [1] * len(kernel)
    dilations, strides = (attributes.get(name) or ones for name in ("dilations", "strides"))
    if kernel and all(1 in pair for pair in zip(kernel, dilations, strict=False)):
        yield "dilations"
    sizes, mode = sizes_of(inputs.get("X"))[2:], attributes.get("auto_pad")
    windows = list(zip(kernel, dilations, strides, sizes or [None] * len(kernel), strict=False))
    if mode in ("NOTSET", "VALID"):
        unpadded = not any(attributes.get("pads") or ())
    else:
        unpadded = bool(kernel) and all(_is_covered(node, *window) for window in windows)
    if unpadded:
        yield "auto_pad"
    # Compilers pad for a last window that hangs over the edge.
    if unpadded and not (attributes.get("ceil_mode") and any(map(_overhangs, windows))):
        yield "count_include_pad"
    if not any(value.uses() or value.is_graph_output() for value in node.outputs[1:]):
        yield "storage_order"  # of MaxPool's indices
    if unpadded and _is_natural(attributes.get("output_shape"), sizes, kernel, strides):
        yield "output_shape"


def _overhangs(window: tuple[int | None, int, int, int | None]) -> bool:
    kernel, dilation, stride, size = window
    return bool(kernel and size and stride > 0 and (size - (kernel - 1) * dilation - 1) % stride)


def _is_covered(
    node: ir.Node, kernel: int | None, dilation: int, stride: int, size: int | None
) -> bool:
    """Whether SAME padding comes to none along an axis."""
    if kernel is None:
        return False
    reach = (kernel - 1) * dilation + 1
    if node.op_type == "ConvTranspose":
        return reach == stride
    return reach == 1 or (size is not None and stride > 0 and reach <= (size % stride or stride))


def _is_natural(asked: Sequence[int] | None, *geometry: Sequence[Any]) -> bool:
    """Whether a ConvTranspose asks for the size that it would have anyway."""
    axes = list(zip(*geometry, strict=False))
    if not asked or any(None in axis for axis in axes):
        return False
    return list(asked) == [(size - 1) * stride + kernel for size, kernel, stride in axes]


def _of_resize(
    attributes: _Attributes, before: Sequence[int | None], after: Sequence[int | None]
) -> Iterator[str]:
    if attributes.get("mode") != "nearest":
        yield "nearest_mode"
    # Enlarged by whole factors, no pixel's centre lies midway between two old ones.
    whole = bool(before and after) and all(
        old and new and new % old == 0 for old, new in zip(before, after, strict=False)
    )
    centred = str(attributes.get("coordinate_transformation_mode")).endswith("half_pixel")
    if whole and centred and str(attributes.get("nearest_mode")).startswith("round"):
        yield "nearest_mode"


def _of_recurrent(
    usual: list[str], attributes: _Attributes, inputs: _Inputs, shape: Sequence[int | None]
) -> Iterator[str]:
    names = [name.lower() for name in attributes.get("activations") or usual]
    if names in (usual, 2 * usual):
        yield from ("activations", "activation_alpha", "activation_beta")
    if _is_all(inputs.get("P"), 0):
        yield "P"
    steps = next(iter(shape[attributes.get("layout", 0) :]), None)
    if _is_all(inputs.get("sequence_lens"), steps):
        yield "sequence_lens"


def _of_pad(inputs: _Inputs, shape: Sequence[int | None]) -> Iterator[str]:
    if _is_all(inputs.get("pads"), 0):
        yield from ("mode", "axes")
    axes = constant_value(inputs.get("axes"))
    if axes is not None and shape and np.array_equal(axes % len(shape), range(len(shape))):
        yield "axes"
