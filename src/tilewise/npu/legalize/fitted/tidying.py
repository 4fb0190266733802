"""Once an edit is in the model: fold its scales and shifts together, and into Convs."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tilewise.frontends.onnx.operators import is_elementwise
from tilewise.frontends.onnx.tensors import Array
from tilewise.npu.graph.builder import NodeBuilder
from tilewise.npu.graph.constants import constant_value, is_standard
from tilewise.npu.graph.editing import WEIGHT_OPS, replace_nodes, write_out_attributes
from tilewise.npu.graph.reductions import reduced_axes
from tilewise.npu.graph.values import holds_floats, operands
from tilewise.npu.legalize.job import Legalization
from tilewise.npu.patterns.spellings import match_at

# A weight may end up in float16 whatever the model's type. So none is scaled past its limit,
# nor so far down that an ordinary weight of 0.004 would be subnormal.
_LARGEST, _LEAST_SCALE = float(np.finfo(np.float16).max), 2.0**-6
_NODES_BACK = 16


@dataclass(frozen=True)
class _Affine:
    """Nodes in order, that together give scale * source + shift."""

    nodes: tuple[ir.Node, ...]
    source: ir.Value
    scale: Array
    shift: Array

    @property
    def output(self) -> ir.Value:
        return self.nodes[-1].outputs[0]

    def then(self, after: "_Affine") -> "_Affine":
        scale, shift = self.scale * after.scale, self.shift * after.scale + after.shift
        return _Affine(self.nodes + after.nodes, self.source, scale, shift)


def tidy_around(added: list[ir.Node], job: Legalization, *, folds: bool = True) -> None:
    for node in added:
        if node.graph is not None and node.op_type == "Conv":
            _spare_the_batch_axis(operands(node)[0], job)

    def is_free(node: ir.Node) -> bool:
        # The half that ends a GELU has to stay as it is, for the toolchain to know the pattern.
        is_kept = node.name in job.options.keep or match_at(node, "Gelu") is not None
        return node.graph is graph and not is_kept

    for node in added if folds else ():
        # An earlier run, or another edit's, may have taken this node in.
        graph = node.graph
        if graph is not None and is_free(node) and (run := _run_around(node, is_free)):
            _fold(run, job, is_free)


def _fold(run: _Affine, job: Legalization, is_free: Callable[[ir.Node], bool]) -> None:
    def takes_it(node: ir.Node | None) -> bool:
        # Ramps are fitted to their own input's codes, so only the model's own Convs take any.
        return node is not None and is_free(node) and not job.names.is_new(node.name)

    build = job.names.builder(None, str(run.nodes[-1].name))
    before, after = run.source.producer(), _only_reader(run.output)
    if before and takes_it(before) and _only_reader(run.source):
        per_channel = job.scheme(before).weights_per_channel
        if (per_channel or run.scale.size == 1) and _into_producer(run, before, build):
            return
    if after and takes_it(after) and _into_reader(run, after, build):
        return
    if len(run.nodes) > 1 and _is_storable(run.scale, run.shift):
        _rewrite(run, build)


def _run_around(node: ir.Node, is_free: Callable[[ir.Node], bool]) -> _Affine | None:
    if (run := _as_affine(node)) is None:
        return None
    while (before := run.source.producer()) and is_free(before) and _only_reader(run.source):
        if (earlier := _as_affine(before)) is None:
            break
        run = earlier.then(run)
    while (after := _only_reader(run.output)) and is_free(after):
        if (later := _as_affine(after)) is None:
            break
        run = run.then(later)
    return run


def _only_reader(value: ir.Value) -> ir.Node | None:
    uses = value.uses()
    return next(iter(uses)).node if len(uses) == 1 and not value.is_graph_output() else None


def _as_affine(node: ir.Node) -> _Affine | None:
    if not is_standard(node, "Add", "Sub", "Mul", "Div"):
        return None
    left, right = map(_fixed, operands(node))
    number, source = (left, operands(node)[1]) if right is None else (right, operands(node)[0])
    if number is None or (left is not None and right is not None) or not holds_floats(source):
        return None
    one, zero = np.ones(()), np.zeros(())
    if node.op_type == "Div":
        divides = right is not None and number.all()
        return _Affine((node,), source, 1 / number, zero) if divides else None
    scale, shift = {
        "Add": (one, number),
        "Sub": (-one, number) if right is None else (one, -number),
        "Mul": (number, zero),
    }[node.op_type]
    return _Affine((node,), source, scale, shift)


def _fixed(value: ir.Value | None) -> Array | None:
    """A stored float in float64. Not a quantized weight, nor one that can be fed."""
    if value is None or value.is_graph_input() or not holds_floats(value):
        return None
    if (node := value.producer()) is None:
        array = None if value.const_value is None else value.const_value.numpy()
    else:
        is_fixed = is_standard(node, *WEIGHT_OPS) and all(
            _fixed(it) is not None for it in operands(node)
        )
        array = constant_value(value) if is_fixed else None
    return None if array is None or not np.isfinite(array).all() else array.astype(np.float64)


def _rewrite(run: _Affine, build: NodeBuilder) -> None:
    """As a scale and then a shift, which Rockchip makes one layer of."""
    result, dtype = run.source, _dtype(run.source)
    if run.scale.ndim or run.scale != 1 or not run.shift.any():
        result = build.op("Mul", result, build.constant(run.scale, dtype))
        result.type = run.source.type
    if run.shift.any():
        build.op("Add", result, build.constant(run.shift, dtype))
    replace_nodes(run.nodes, build.nodes)


def _into_producer(run: _Affine, node: ir.Node, build: NodeBuilder) -> bool:
    if (layer := _weights_and_bias(node)) is None:
        return False
    weights, bias = layer
    scale, shift = (_by_channel(it, weights.ndim, len(weights)) for it in (run.scale, run.shift))
    if scale is None or shift is None:
        return False
    weights, bias = (weights.T * scale).T, bias * scale + shift
    if not _is_storable(weights, bias) or np.abs(scale).min() < _LEAST_SCALE:
        return False
    _convolve(node, operands(node)[0], weights, bias, build)
    replace_nodes([node, *run.nodes], build.nodes)
    return True


def _into_reader(run: _Affine, node: ir.Node, build: NodeBuilder) -> bool:
    """A scale for each input channel stays out, since weights are quantized by output channel."""
    if (layer := _weights_and_bias(node)) is None or run.scale.size > 1 or run.shift.size > 1:
        return False
    weights, bias = layer
    scale, shift, source = run.scale.item(), run.shift.item(), run.source
    if abs(scale) < _LEAST_SCALE or max(run.scale.ndim, run.shift.ndim) > 0:
        return False
    if not _is_storable(weights * scale) or scale == 1:
        return False
    if shift:
        # In the bias it would multiply the weights' rounding errors, and miss the padded border.
        source = build.op("Add", source, build.constant(shift / scale, _dtype(source)))
        source.type = run.source.type
    _convolve(node, source, weights * scale, bias, build)
    replace_nodes([*run.nodes, node], build.nodes)
    return True


def _weights_and_bias(node: ir.Node) -> tuple[Array, Array] | None:
    if not is_standard(node, "Conv") or (weights := _fixed(node.inputs[1])) is None:
        return None
    given = operands(node)[2:]
    bias = _fixed(given[0]) if given else np.zeros(len(weights))
    return None if bias is None else (weights, bias)


def _by_channel(array: Array, rank: int, channels: int) -> Array | None:
    """One number for each channel of a map, if the array varies along no other axis."""
    shape = (1,) * (rank - array.ndim) + array.shape
    if array.ndim > rank or shape[1] not in (1, channels) or shape[1] != array.size:
        return None
    return np.broadcast_to(array.ravel(), channels)


def _convolve(like: ir.Node, x: ir.Value, weights: Array, bias: Array, build: NodeBuilder) -> None:
    dtype = _dtype(operands(like)[1])
    build.like(like, x, build.constant(weights, dtype), build.constant(bias, dtype))
    build.nodes[-1].name = like.name
    write_out_attributes(build.nodes[-1])  # Under its old name, it does not count as new.


def _is_storable(*arrays: Array) -> bool:
    return all(np.abs(array).max(initial=0) <= _LARGEST for array in arrays)


def _dtype(value: ir.Value) -> np.dtype[np.generic]:
    assert value.dtype is not None
    return value.dtype.numpy()


def _spare_the_batch_axis(value: ir.Value, job: Legalization) -> None:
    """Respell a mean or a sum over all axes that leads to the value, with the same result.

    rknn-toolkit2 makes a scalar of it in spite of `keepdims`, and then fails on a Conv after it.
    """
    values = [value]
    for _ in range(_NODES_BACK):
        node = values.pop(0).producer() if values else None
        if node is not None and (is_elementwise(node.op_type) or node.op_type == "Reshape"):
            values += operands(node)
        elif node is not None and is_standard(node, "ReduceMean", "ReduceSum"):
            data, axes = operands(node)[0], reduced_axes(node)
            is_total = axes and data.shape is not None and 1 < len(axes) == len(data.shape)
            if axes and data.shape and is_total and node.name not in job.options.keep:
                build = job.names.builder(None, str(node.name))
                if data.shape[0] != 1:
                    data = build.reshape(data, [1, -1] + [0] * (len(axes) - 2))
                build.along(node.op_type, data, axes[1:])
                replace_nodes([node], build.nodes)
