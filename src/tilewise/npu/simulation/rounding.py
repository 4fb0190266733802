"""Write a toolchain's rounding into a model, as QuantizeLinear and DequantizeLinear nodes."""

from collections.abc import Callable, Collection, Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from tilewise.frontends.onnx.nodes import attributes_of
from tilewise.frontends.onnx.tensors import Array
from tilewise.npu.check.weights import has_weights
from tilewise.npu.graph.builder import Names, NodeBuilder
from tilewise.npu.graph.constants import (
    constant_reader,
    constant_scalar,
    constant_value,
    is_standard,
)
from tilewise.npu.graph.editing import drop_unused_constant
from tilewise.npu.graph.values import MOVING_OPS, holds_floats, operands, sizes_of, sole_reader
from tilewise.npu.quantize.calibration import Range
from tilewise.npu.quantize.grids import FLOAT16_MAX, Grid, IntegerGrid
from tilewise.npu.quantize.quantizers import op_rules
from tilewise.npu.quantize.schemes import (
    INT32_MAX,
    WeightGrids,
    activation_grid,
    bias_codes,
    element_bytes,
    tensor_grid,
    weight_grids,
)
from tilewise.npu.simulation.layers import Layers
from tilewise.npu.simulation.ranges import FIRST_OPSET_WITH_WHERE, Seen
from tilewise.npu.simulation.shapes import Shapes
from tilewise.npu.simulation.stored_constants import storage_of
from tilewise.targets.target import Scheme

_FIRST_OPSET_PER_CHANNEL, _FIRST_OPSET_16_BITS = 13, 21
_ORT_DOMAIN = "com.microsoft"  # the same ops, for any opset


@dataclass(frozen=True, eq=False)
class Switch:
    """A rounding that is off unless it is asked for: of `tensor`, or of the weights of `node`.

    Weights are an input of the model under the name `tensor`, to be fed `rounded()`.
    """

    tensor: str
    node: ir.Node | None
    readers: tuple[ir.Node, ...] = ()
    rounded: Callable[[], Array] | None = None


@dataclass
class Rounding:
    """Changes `model`. `scheme` gives a node's scheme, or None for one that stays in float.

    `grids` starts with those that the model fixes. The nodes named in `wide` run in
    `wide_scheme`, and readers of another type get converted copies of their results.
    """

    model: ir.Model
    shapes: Shapes
    layers: Layers
    seen: Seen
    scheme: Callable[[ir.Node], Scheme | None]
    grids: dict[str | None, Grid] = field(default_factory=dict)
    wide: Collection[str | None] = ()
    wide_scheme: Scheme | None = None

    def __post_init__(self) -> None:
        self._names = Names(self.model)
        self._is_kept = False
        self._settings: ir.Value | None = None
        self._switches: list[Switch] = []
        self._has_weights = has_weights(self.model)

    def round_all(self) -> None:
        """For a simulation: every float that a chip would store."""
        graph = self.model.graph
        on_host = (node for node in graph if node.name in self.layers.on_host)
        for value in [*graph.inputs, *(value for node in on_host for value in node.outputs)]:
            if not value.is_initializer():
                is_computed = value.producer() is not None
                self._round(value, self._on_npu(value.consumers()), is_copy=is_computed)
        for node in self.layers.nodes:
            self._round_constants(node)
            for value in node.outputs:
                if (grid := self._inherited(node)) is not None:
                    self.grids[value.name] = grid
                if node.name in self.wide and value not in self.layers.unrounded:
                    self._round_wide(value, is_on_a_grid=grid is not None)
                elif grid is None and value not in self.layers.unrounded:
                    self._round(value, value.consumers())

    def _on_npu(self, nodes: Iterable[ir.Node | None]) -> list[ir.Node]:
        return [node for node in filter(None, nodes) if node.name not in self.layers.on_host]

    def round_by_switches(self, name: str) -> list[Switch]:
        """As `round_all`, with a new input: a vector with 1 for each switch that is on, else 0."""
        self._settings = ir.val(name, ir.DataType.FLOAT, [None])
        self.round_all()
        self.model.graph.inputs.append(self._settings)
        return self._switches

    def _round_wide(self, value: ir.Value, *, is_on_a_grid: bool) -> None:
        name, readers = value.name, value.consumers()
        narrow = [node for node in self._on_npu(readers) if node.name not in self.wide]
        grid = self.grids.get(name)
        is_narrow_already = isinstance(grid, IntegerGrid) and grid.dtype.endswith("8")
        schemes = list(filter(None, map(self.scheme, narrow)))
        if schemes and not is_narrow_already and holds_floats(value) and name in self.seen:
            reader = sole_reader(value)
            scheme, op = max(schemes, key=element_bytes), reader.op_type if reader else ""
            converted = tensor_grid(scheme, self.seen[name].range, reader=op)
            self._round(value, narrow, converted, is_copy=True)
        if not is_on_a_grid:
            self._round(value, readers)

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
        is_move = is_standard(node, *MOVING_OPS) and holds_floats(node.outputs[0])
        return self.grids.get(operands(node)[0].name) if is_move else None

    def _scheme(self, node: ir.Node) -> Scheme | None:
        return self.wide_scheme if node.name in self.wide else self.scheme(node)

    def _grid(self, value: ir.Value) -> Grid | None:
        """Between layers to which a config gives two types, a tensor has the wider."""
        producer = next(iter(self._on_npu([value.producer()])), None)
        readers = self._on_npu(value.consumers())
        readers = [node for node in readers if not self.layers.folding.folds(node)]
        narrow = [node for node in readers if node.name not in self.wide]
        if producer is None:
            ends = narrow or readers
        else:
            ends = [producer] if producer.name in self.wide else [producer, *narrow]
        schemes = list(map(self._scheme, ends))
        if not schemes or None in schemes or not holds_floats(value):
            return None
        scheme = max(filter(None, schemes), key=element_bytes)
        if value.name in self.grids or scheme.activations == "float16":
            return self.grids.get(value.name) or activation_grid(scheme, 0, 0)
        if (imposed := self._imposed(producer, scheme)) is not None:
            return imposed
        if value.name not in self.seen:
            return None
        ops = (node.op_type if node else "" for node in (producer, sole_reader(value)))
        return tensor_grid(scheme, self.seen[value.name].range, *ops)

    def _imposed(self, producer: ir.Node | None, scheme: Scheme) -> Grid | None:
        """The grid of an op's input, if the quantizer gives that to its result too."""
        if producer is None or producer.op_type not in op_rules(scheme).keeps_grid:
            return None
        source, window = operands(producer)[0], producer.attributes.get_ints("kernel_shape", ())
        longest = op_rules(scheme).longest_window
        if longest and (max(window) > longest or set(sizes_of(producer.outputs[0])[2:]) == {1}):
            return None
        table = constant_reader(source)() if self.layers.folding.is_constant(source) else None
        if table is not None and table.size and np.isfinite(table).all():
            return activation_grid(scheme, float(table.min()), float(table.max()))
        grid = self.grids.get(source.name)
        return grid if isinstance(grid, IntegerGrid) and grid.dtype == scheme.activations else None

    def _round(
        self,
        value: ir.Value,
        readers: Sequence[ir.Node],
        grid: Grid | None = None,
        *,
        is_copy: bool = False,
    ) -> None:
        """A copy is for these readers only, and not for the model's outputs."""
        graph, producer = value.graph, value.producer()
        if self.layers.folding.is_constant(value) or (grid := grid or self._grid(value)) is None:
            return
        assert isinstance(graph, ir.Graph)
        build = self._names.builder(graph, str(value.name))
        result = self._on_grid(build, value, grid)
        if self._settings is not None:
            result = self._switched(build, result, value)
            self._switches.append(Switch(str(value.name), producer, tuple(readers)))
        for node in build.nodes:
            if value.name in self.shapes:
                self.shapes.setdefault(node.outputs[0].name, self.shapes[value.name])
        result.type, self.grids[result.name] = value.type, grid
        if not is_copy:
            self.grids[value.name] = grid
        if producer is None:
            graph.insert_before(graph[0], build.nodes)
        else:
            graph.insert_after(producer, build.nodes)
        for use in list(value.uses()):
            if use.node in readers:
                use.node.replace_input_with(use.idx, result)
        if producer is not None and value.is_graph_output() and not is_copy:
            result.shape, value.name, result.name = value.shape, result.name, value.name
            graph.outputs[:] = [result if it is value else it for it in graph.outputs]

    def _switched(self, build: NodeBuilder, rounded: ir.Value, value: ir.Value) -> ir.Value:
        setting = build.op("Gather", self._settings, build.constant(len(self._switches), np.int64))
        if build.opset >= FIRST_OPSET_WITH_WHERE:
            is_on = build.op("Cast", setting, to=ir.DataType.BOOL)
            self.shapes[setting.name] = self.shapes[is_on.name] = ()
            return build.op("Where", is_on, rounded, value)
        share = build.op("Cast", setting, to=value.dtype)
        self.shapes[setting.name] = self.shapes[share.name] = ()
        return build.op("Add", value, build.op("Mul", build.op("Sub", rounded, value), share))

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
        scheme = self._scheme(node)
        if scheme is None or not is_standard(node):
            return
        if node.op_type == "Reciprocal" and op_rules(scheme).rounds_reciprocal_s_one:
            self._round_one(node)
            return
        if node.op_type == "MatMul" and op_rules(scheme).narrows_second_factor:
            self._narrow_second_factor(node)
        for index in range(len(node.inputs)):
            value = node.inputs[index]  # A bias is replaced along with its weights.
            if value is None or not holds_floats(value):
                continue
            if value.name in self.grids or _is_dequantized(value):
                continue
            storage = storage_of(node, index, scheme, self._has_weights)
            if storage is not None and self.layers.folding.is_constant(value):
                array = constant_reader(value)()
                if array is not None and array.size:
                    self._round_constant(node, index, array, *storage)

    def _round_one(self, node: ir.Node) -> None:
        x, graph = operands(node)[0], node.graph
        if self._is_kept or (grid := self.grids.get(x.name)) is None:
            return
        assert graph is not None
        build = self._names.builder(graph, str(node.name), x.dtype)
        node.replace_input_with(0, build.op("Div", x, grid.snap(1.0)))
        graph.insert_before(node, build.nodes)

    def _narrow_second_factor(self, node: ir.Node) -> None:
        factor, graph = operands(node)[1], node.graph
        grid = self.grids.get(factor.name)
        if self._is_kept or not (isinstance(grid, IntegerGrid) and grid.dtype.endswith("16")):
            return
        assert graph is not None
        build = self._names.builder(graph, str(node.name))
        low, high = grid.limits.tolist()
        node.replace_input_with(
            1, self._on_grid(build, factor, IntegerGrid.from_range(low, high, "uint8"))
        )
        graph.insert_before(node, build.nodes)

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
        if self._widens(node, index, scheme):
            self._switch_weights(node, index, grids)
            return
        scale = grids.scale.astype(np.float32).reshape(() if axis is None else -1)
        zero = grids.zero_point.reshape(scale.shape)
        self._store(node, index, array, scheme.weights, grids.quantize, (scale, zero), axis)
        if bias is not None and scale.size in (1, bias.size):
            step = np.asarray(np.multiply(scale, source_scale, dtype=np.float32))
            codes, grid = bias_codes(bias, step), (step, np.zeros_like(step, "i4"))
            self._store(node, 2, bias, "int32", lambda _: codes, grid, None if axis is None else 0)

    def _widens(self, node: ir.Node, index: int, stored: Scheme) -> bool:
        """Whether there are switches, and the constant has more bits once the node is wide."""
        if self._settings is None or self.wide_scheme is None:
            return False
        wide = storage_of(node, index, self.wide_scheme, self._has_weights)
        return wide is None or wide[0].weights != stored.weights

    def _switch_weights(self, node: ir.Node, index: int, grids: WeightGrids) -> None:
        """A branch between two sets of weights would copy them at each run. An input does not."""
        old, graph = node.inputs[index], self.model.graph
        assert old is not None and old.dtype is not None
        name, read, dtype = (
            self._names.fresh(f"{node.name}/input{index}"),
            constant_reader(old),
            old.dtype,
        )
        shape = ir.Shape(read().shape)
        tensor = ir.LazyTensor(lambda: ir.tensor(read()), dtype, shape, name=name)
        value = ir.val(name, dtype, shape, const_value=tensor)
        graph.register_initializer(value)
        graph.inputs.append(value)
        self.shapes[name] = shape.numpy()
        node.replace_input_with(index, value)
        drop_unused_constant(old)

        def rounded() -> Array:
            return np.asarray(grids.snap(read()), dtype.numpy()).reshape(shape.numpy())

        self._switches.append(Switch(name, node, rounded=rounded))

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
        read = constant_reader(old)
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


def _is_dequantized(value: ir.Value) -> bool:
    producer = value.producer()
    return producer is not None and producer.op_type == "DequantizeLinear"


def _as_float16(array: Array) -> Array:
    """A mask stays finite, as the toolchains see to."""
    return np.clip(array, -FLOAT16_MAX, FLOAT16_MAX).astype(np.float16)
