"""Write a toolchain's rounding into a model, as QuantizeLinear and DequantizeLinear nodes."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from tilewise.frontends.onnx.nodes import attributes_of
from tilewise.frontends.onnx.tensors import Array
from tilewise.npu.check.weights import has_weights
from tilewise.npu.graph.builder import Names, NodeBuilder
from tilewise.npu.graph.constants import constant_scalar, constant_value, is_standard
from tilewise.npu.graph.editing import drop_unused_constant
from tilewise.npu.graph.values import holds_floats, operands, sole_reader
from tilewise.npu.quantize.calibration import Range
from tilewise.npu.quantize.grids import FLOAT16_MAX, Grid, IntegerGrid
from tilewise.npu.quantize.quantizers import op_rules
from tilewise.npu.quantize.schemes import (
    INT32_MAX,
    activation_grid,
    bias_codes,
    element_bytes,
    tensor_grid,
    weight_grids,
)
from tilewise.npu.simulation.layers import Layers
from tilewise.npu.simulation.ranges import Seen
from tilewise.npu.simulation.shapes import Shapes
from tilewise.targets.target import Scheme

# These only move values, so their results keep the grid of their first input.
_MOVES = (
    *("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Dropout", "Cast"),
    *("Slice", "Split", "Gather", "Expand", "Tile", "MaxPool", "DepthToSpace", "SpaceToDepth"),
)
# Their constants are data. Those of other ops, such as Clip's bounds, are settings.
_ARITHMETIC = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Sum", "Where", "PRelu", "Concat"),
    *("MatMul", "Gemm", "LayerNormalization", "InstanceNormalization", "RMSNormalization"),
    *("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal"),
)
_FIRST_OPSET_PER_CHANNEL, _FIRST_OPSET_16_BITS = 13, 21
_ORT_DOMAIN = "com.microsoft"  # the same ops, for any opset


@dataclass
class Rounding:
    """Changes `model`. `scheme` gives a node's scheme, or None for one that stays in float.

    `grids` starts with those that the model fixes. With `switches`, a vector of booleans, the
    n-th of the `rounded` tensors is rounded only if the n-th is true.
    """

    model: ir.Model
    shapes: Shapes
    layers: Layers
    seen: Seen
    scheme: Callable[[ir.Node], Scheme | None]
    grids: dict[str | None, Grid] = field(default_factory=dict)
    switches: ir.Value | None = None
    rounded: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._names = Names(self.model)
        self._is_kept = False
        self._has_weights = has_weights(self.model)

    def round_all(self) -> None:
        """For a simulation: every float that a chip would store."""
        for value in list(self.model.graph.inputs):
            if not value.is_initializer():
                self._round(value, value.consumers())
        for node in self.layers.nodes:
            self._round_constants(node)
            for value in node.outputs:
                if (grid := self._inherited(node)) is not None:
                    self.grids[value.name] = grid
                elif value not in self.layers.unrounded:
                    self._round(value, value.consumers())

    def round_around(self, nodes: Container[ir.Node]) -> None:
        """For a QDQ model: all that these nodes read and write, in the form that compilers take."""
        self._is_kept = True
        for node in filter(nodes.__contains__, self.layers.nodes):
            for value in dict.fromkeys(operands(node)):
                if not (_is_dequantized(value) or value in self.layers.unrounded):
                    self._round(value, [it for it in value.consumers() if it in nodes])
            self._round_constants(node)
            inherited = self._inherited(node)
            for value in node.outputs:
                is_quantized = any(it.op_type == "QuantizeLinear" for it in value.consumers())
                if not (is_quantized or value in self.layers.unrounded):
                    self._round(value, value.consumers(), inherited)
            if is_standard(node, "Relu", "Clip") and node.inputs[0] in self.layers.unrounded:
                self._settle_clip(node)

    def _inherited(self, node: ir.Node) -> Grid | None:
        is_move = is_standard(node, *_MOVES) and holds_floats(node.outputs[0])
        return self.grids.get(operands(node)[0].name) if is_move else None

    def _grid(self, value: ir.Value) -> Grid | None:
        """Between layers of two types, a tensor has the wider."""
        ends = filter(None, (value.producer(), *value.consumers()))
        schemes = [self.scheme(node) for node in ends]
        if not schemes or None in schemes or not holds_floats(value):
            return None
        scheme = max(filter(None, schemes), key=element_bytes)
        if value.name in self.grids or scheme.activations == "float16":
            return self.grids.get(value.name) or activation_grid(scheme, 0, 0)
        if (imposed := self._imposed(value.producer(), scheme)) is not None:
            return imposed
        if value.name not in self.seen:
            return None
        producer, reader = (
            node.op_type if node else "" for node in (value.producer(), sole_reader(value))
        )
        seen = (0.0, 1.0) if producer == "Softmax" else self.seen[value.name].range
        return tensor_grid(scheme, seen, producer, reader)

    def _imposed(self, producer: ir.Node | None, scheme: Scheme) -> Grid | None:
        """The grid of an op's input, if the quantizer gives that to its result too."""
        if producer is None or producer.op_type not in op_rules(scheme).keeps_grid:
            return None
        source = operands(producer)[0]
        table = _reader(source)() if self.layers.folding.is_constant(source) else None
        if table is not None and table.size and np.isfinite(table).all():
            return activation_grid(scheme, float(table.min()), float(table.max()))
        grid = self.grids.get(source.name)
        return grid if isinstance(grid, IntegerGrid) and grid.dtype == scheme.activations else None

    def _round(self, value: ir.Value, readers: Sequence[ir.Node], grid: Grid | None = None) -> None:
        graph, producer = value.graph, value.producer()
        if self.layers.folding.is_constant(value) or (grid := grid or self._grid(value)) is None:
            return
        assert isinstance(graph, ir.Graph)
        build = self._names.builder(graph, str(value.name))
        result = self._on_grid(build, value, grid)
        if self.switches is not None:
            switch = build.op("Gather", self.switches, build.constant(len(self.rounded), np.int64))
            result = build.op("Where", switch, result, value)
            self.shapes[switch.name] = ()
        self.rounded.append(str(value.name))
        for node in build.nodes:
            if value.name in self.shapes:
                self.shapes.setdefault(node.outputs[0].name, self.shapes[value.name])
        result.type, self.grids[value.name], self.grids[result.name] = value.type, grid, grid
        if producer is None:
            graph.insert_before(graph[0], build.nodes)
        else:
            graph.insert_after(producer, build.nodes)
        for use in list(value.uses()):
            if use.node in readers:
                use.node.replace_input_with(use.idx, result)
        if producer is not None and value.is_graph_output():
            result.shape, value.name, result.name = value.shape, result.name, value.name
            graph.outputs[:] = [result if it is value else it for it in graph.outputs]

    def _on_grid(self, build: NodeBuilder, value: ir.Value, grid: Grid) -> ir.Value:
        if not isinstance(grid, IntegerGrid):
            return build.op("Cast", build.op("Cast", value, to=ir.DataType.FLOAT16), to=value.dtype)
        is_float32 = value.dtype == ir.DataType.FLOAT
        x = value if is_float32 else build.op("Cast", value, to=ir.DataType.FLOAT)
        scale = self._constant(build, np.float32(grid.scale))
        zero = self._constant(build, np.array(grid.zero_point, grid.dtype))
        for op in ("QuantizeLinear", "DequantizeLinear"):
            x = self._linear(build, op, grid.dtype, x, scale, zero)
        return x if is_float32 else build.op("Cast", x, to=value.dtype)

    def _linear(
        self, build: NodeBuilder, op: str, dtype: str, *inputs: ir.Value, **axis: int
    ) -> ir.Value:
        result = build.op(op, *inputs, **axis)
        lacks_type = dtype.endswith("16") and build.opset < _FIRST_OPSET_16_BITS
        if lacks_type or not self._is_kept:
            build.nodes[-1].domain, build.nodes[-1].version = _ORT_DOMAIN, 1
            self.model.opset_imports.setdefault(_ORT_DOMAIN, 1)
        return result

    def _constant(self, build: NodeBuilder, array: Any) -> ir.Value:
        value = build.constant(array, array.dtype)
        self.shapes[value.name] = array.shape
        return value

    def _settle_clip(self, node: ir.Node) -> None:
        """Its input gets its result's grid. If that grid clips as much, the node goes."""
        x, result = operands(node)[0], node.outputs[0]
        grid = self.grids.get(result.name)
        if not isinstance(grid, IntegerGrid):
            return
        low, high = _clip_bounds(node)
        clipped = np.clip(grid.limits, low, high)
        if not np.array_equal(grid.snap(clipped), grid.limits) or result.is_graph_output():
            self._round(x, [node], grid)
            return
        assert node.graph is not None
        settings = operands(node)[1:]
        result.replace_all_uses_with(x)
        node.graph.remove(node, safe=True)
        x.name = result.name
        for value in settings:
            drop_unused_constant(value)

    def _round_constants(self, node: ir.Node) -> None:
        scheme = self.scheme(node)
        if scheme is None or not is_standard(node):
            return
        for index in range(len(node.inputs)):
            value = node.inputs[index]  # A bias is replaced along with its weights.
            if value is None or not holds_floats(value):
                continue
            if value.name in self.grids or _is_dequantized(value):
                continue
            storage = self._storage(node, index, scheme)
            if storage is not None and self.layers.folding.is_constant(value):
                array = _reader(value)()
                if array is not None and array.size:
                    self._round_constant(node, index, array, *storage)

    def _storage(
        self, node: ir.Node, index: int, scheme: Scheme
    ) -> tuple[Scheme, int | None] | None:
        """For a constant input that is rounded: a scheme with its type as weights, and its axis."""
        op, rules, axis = node.op_type, op_rules(scheme), _channel_axis(node, index)
        if op in rules.per_tensor_weights:
            return scheme, None
        if op in rules.weighted_norms and index > 0:
            # With no real weights, the quantizer is told to store them unsigned too.
            if not self._has_weights and scheme.activations.startswith("u"):
                scheme = replace(scheme, weights="uint8", weights_symmetric=False)
            return (scheme, None) if index == 1 else None
        if axis is not None and op not in rules.without_weights:
            return scheme, axis
        has_bits = scheme.folds_scales and scheme.activations != "float16"
        if axis is None and (op not in _ARITHMETIC or has_bits):
            return None
        return replace(scheme, weights=scheme.activations, weights_symmetric=scheme.symmetric), None

    def _round_constant(
        self, node: ir.Node, index: int, array: Array, scheme: Scheme, axis: int | None
    ) -> None:
        if scheme.weights == "float16":
            self._store(node, index, array, "float16", _as_float16)
            return
        can_split = not self._is_kept or self.model.opset_imports[""] >= _FIRST_OPSET_PER_CHANNEL
        is_split = can_split and scheme.weights_per_channel and array.ndim > 1
        axis = axis % array.ndim if axis is not None and is_split else None
        source = self.grids.get(operands(node)[0].name)
        biased = ("Conv", "Gemm", *op_rules(scheme).weighted_norms)
        has_bias = node.op_type in biased and index == 1 and len(operands(node)) >= 3
        bias = constant_value(node.inputs[2]) if has_bias else None
        source_scale = source.scale if isinstance(source, IntegerGrid) else 0.0
        if not source_scale or (bias is not None and bias.ndim != 1):
            bias = None
        # As onnxruntime does, weights get a coarser scale where their bias would not fit.
        bias = None if bias is None else bias.astype(np.float64)
        least = 0.0 if bias is None else np.abs(bias) / (source_scale * INT32_MAX / 2)
        grids = weight_grids(array, scheme, axis, least)
        if not np.isfinite(grids.scale).all():
            return  # an infinite bound, or a mask
        scale = grids.scale.astype(np.float32).reshape(() if axis is None else -1)
        zero = grids.zero_point.reshape(scale.shape)
        self._store(node, index, array, scheme.weights, grids.quantize, (scale, zero), axis)
        if bias is not None and scale.size in (1, bias.size):
            step = np.asarray(np.multiply(scale, source_scale, dtype=np.float32))
            codes, grid = bias_codes(bias, step), (step, np.zeros_like(step, "i4"))
            self._store(node, 2, bias, "int32", lambda _: codes, grid, None if axis is None else 0)

    def _store(
        self,
        node: ir.Node,
        index: int,
        array: Array,
        dtype: str,
        encode: Callable[[Array], Array],
        grid: Sequence[Array] = (),
        axis: int | None = None,
    ) -> None:
        """The codes are made only while the model is written, so weights are never held twice."""
        old, graph = node.inputs[index], node.graph
        assert old is not None and old.dtype is not None and graph is not None
        build = self._names.builder(graph, f"{node.name}/input{index}")
        name, kind = build.name("codes"), ir.DataType.from_numpy(np.dtype(dtype))
        shape = ir.Shape(array.shape)
        read = _reader(old)
        tensor = ir.LazyTensor(lambda: ir.tensor(encode(read())), kind, shape, name=name)
        value = ir.val(name, kind, shape, const_value=tensor)
        graph.register_initializer(value)
        if grid:
            settings = [self._constant(build, it) for it in grid]
            along = {} if axis is None else {"axis": axis}
            value = self._linear(build, "DequantizeLinear", dtype, value, *settings, **along)
        if not grid or old.dtype != ir.DataType.FLOAT:
            value = build.op("Cast", value, to=old.dtype)
        value.type, self.shapes[value.name] = ir.TensorType(old.dtype), array.shape
        graph.insert_before(node, build.nodes)
        node.replace_input_with(index, value)
        drop_unused_constant(old)


def _clip_bounds(node: ir.Node) -> Range:
    """NaN for one that is not known."""
    if node.op_type == "Relu":
        return 0.0, np.inf
    given = attributes_of(node)
    bounds = [given.get("min", -np.inf), given.get("max", np.inf)]
    for index, value in enumerate(node.inputs[1:]):
        if value is not None:
            number = constant_scalar(value)
            bounds[index] = np.nan if number is None else number
    return bounds[0], bounds[1]


def _channel_axis(node: ir.Node, index: int) -> int | None:
    """For a node's weights, the axis of its output channels."""
    if node.op_type in ("LSTM", "GRU", "RNN"):
        return 1 if index in (1, 2) else None
    axes = {"Conv": 0, "ConvTranspose": 1, "MatMul": -1, "Gemm": 1}
    is_transposed = node.op_type == "Gemm" and bool(node.attributes.get_int("transB"))
    return None if index != 1 else 0 if is_transposed else axes.get(node.op_type)


def _reader(value: ir.Value) -> Callable[[], Any]:
    """Gives a constant's array, or None, even once the value has left its graph.

    Exporters leave a Transpose on weights that are too large for `constant_value`.
    """
    node = value.producer()
    if node is None and value.const_value is not None:
        return value.const_value.numpy
    if node is None or not is_standard(node, "Transpose", "Identity"):
        array = constant_value(value)
        return lambda: array
    read, order = _reader(operands(node)[0]), node.attributes.get_ints("perm")
    return read if node.op_type == "Identity" or read() is None else lambda: read().transpose(order)


def _is_dequantized(value: ir.Value) -> bool:
    producer = value.producer()
    return producer is not None and producer.op_type == "DequantizeLinear"


def _as_float16(array: Array) -> Array:
    """A mask stays finite, as the toolchains see to."""
    return np.clip(array, -FLOAT16_MAX, FLOAT16_MAX).astype(np.float16)
