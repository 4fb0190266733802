"""Masks that are computed in integers and booleans, computed in floats instead.

Floats hold small whole numbers exactly. Only what starts from booleans, or from inputs that hold
zeros and ones, is taken for a mask: other integers, such as tokens, would not survive quantization.
"""

from collections.abc import Collection, Iterator
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from tilewise.npu.graph.builder import NodeBuilder
from tilewise.npu.graph.constants import Folding, constant_value, is_standard
from tilewise.npu.graph.values import holds_floats, operands
from tilewise.npu.legalize.structural.recipes import VIEWS, again, known, require

# The first operand of these is the data, and any others are settings.
_ON_ONE_TENSOR = (
    *VIEWS,
    *("Identity", "Transpose", "Expand", "Tile", "Slice", "Gather", "GatherND", "GatherElements"),
    *("Neg", "Abs", "CumSum", "ReduceSum", "ReduceMax", "ReduceMin"),
)
_ARITHMETIC = ("Add", "Sub", "Mul", "Min", "Max", "Concat")
_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_LOGIC = ("Not", "And", "Or", "Xor", "Where", "Cast")
_WHOLE = (ir.DataType.BOOL, ir.DataType.INT32, ir.DataType.INT64)
# At 8 bits, a mask's numbers stay apart from each other only while they are small.
_LARGEST_CONSTANT = 127


class Masks:
    """Of one graph. `binary` names the integer inputs that hold only zeros and ones."""

    def __init__(self, graph: ir.Graph, folding: Folding, binary: Collection[str]) -> None:
        self._folding = folding
        self._masks = {value for value in graph.inputs if value.name in binary}
        # The nodes that compute a mask from others, and those that make floats of one.
        self._steps: set[ir.Node] = set()
        self._ends: list[ir.Node] = []
        for node in graph:
            varying = (value for value in operands(node) if not folding.is_constant(value))
            self._masks.update(value for value in varying if value.dtype == ir.DataType.BOOL)
            if not self._is_on_masks(node):
                continue
            if node.outputs[0].dtype in _WHOLE:
                self._steps.add(node)
                self._masks.add(node.outputs[0])
            elif holds_floats(node.outputs[0]):
                self._ends.append(node)

    def regions(self) -> Iterator[list[ir.Node]]:
        """The nodes that stand or fall together, since they share a mask."""
        left = dict.fromkeys(self._ends)
        while left:
            region, waiting = set[ir.Node](), [next(iter(left))]
            while waiting:
                if (node := waiting.pop()) not in region:
                    region.add(node)
                    for mask in self._masks.intersection([*operands(node), *node.outputs]):
                        near = filter(None, [*mask.consumers(), mask.producer()])
                        waiting += [
                            other for other in near if other in self._steps or other in left
                        ]
            left = {node: None for node in left if node not in region}
            yield [node for node in known(next(iter(region)).graph) if node in region]

    def _is_on_masks(self, node: ir.Node) -> bool:
        ops = (*_ON_ONE_TENSOR, *_ARITHMETIC, *_COMPARISONS, *_LOGIC)
        if not is_standard(node, *ops) or self._folding.folds(node):
            return False
        is_constant, data = self._folding.is_constant, operands(node)
        if node.op_type == "Where" and holds_floats(node.outputs[0]):
            return data[0] in self._masks
        if node.op_type in _ON_ONE_TENSOR:
            return data[0] in self._masks and all(map(is_constant, data[1:]))
        return all(
            _is_small(value) if is_constant(value) else value in self._masks for value in data
        )


def _is_small(constant: ir.Value) -> bool:
    array = constant_value(constant)
    return (
        constant.dtype in _WHOLE
        and array is not None
        and bool(np.all(np.abs(array.astype(np.float64)) <= _LARGEST_CONSTANT))
    )


class FloatMasks:
    """Writes one region again, in the builder's type. `finite` names the floats that are so."""

    def __init__(
        self, region: Collection[ir.Node], build: NodeBuilder, finite: Collection[str | None]
    ) -> None:
        self._region, self._build, self._finite = set(region), build, finite
        self._floats: dict[ir.Value, ir.Value] = {}
        self._dtype = known(build.dtype).numpy()
        self._tests_floats = False

    def end(self, node: ir.Node) -> ir.Value:
        """The result of a Cast to floats, or of a Where between them."""
        require(node.outputs[0].dtype == self._build.dtype)
        mask = self._float(known(node.inputs[0]))
        if node.op_type == "Cast":
            return mask
        # Zero times infinity is NaN. A test on floats may be there to keep such values out.
        for choice in operands(node)[1:]:
            if (array := constant_value(choice)) is not None:
                require(np.isfinite(array).all())
            else:
                require(choice.name in self._finite and not self._tests_floats)
        return self._choose(mask, *node.inputs[1:])

    def _float(self, value: ir.Value) -> ir.Value:
        if value not in self._floats:
            node = value.producer()
            if node is not None and node in self._region:
                self._floats[value] = self._step(node)
            elif (array := constant_value(value)) is not None:
                self._floats[value] = self._build.constant(array, self._dtype)
            else:
                self._tests_floats |= node is not None and any(map(holds_floats, operands(node)))
                self._floats[value] = self._build.op("Cast", value, to=self._build.dtype)
        return self._floats[value]

    def _step(self, node: ir.Node) -> ir.Value:
        op, build = node.op_type, self._build
        count = 1 if op in _ON_ONE_TENSOR else len(node.inputs)
        data = [self._float(known(value)) for value in node.inputs[:count]]
        if op in _ON_ONE_TENSOR or op in _ARITHMETIC:
            return again(node, build, *data, *node.inputs[count:])[0]
        if op == "Cast":
            types = known(node.inputs[0]).dtype, node.outputs[0].dtype
            is_test = types[0] != types[1] == ir.DataType.BOOL
            return self._saturated(build.op("Abs", data[0])) if is_test else data[0]
        if op == "Not":
            return self._not(data[0])
        if op == "Where":
            return self._choose(*data)
        if op in ("And", "Or"):
            return (
                build.op("Mul", *data) if op == "And" else self._saturated(build.op("Add", *data))
            )
        # Whole numbers that differ do so by 1 or more.
        difference = build.op("Sub", *data[:: -1 if op in ("Less", "GreaterOrEqual") else 1])
        differs = self._saturated(
            build.op("Abs", difference) if op in ("Equal", "Xor") else difference
        )
        return self._not(differs) if op.endswith("Equal") else differs

    def _not(self, mask: ir.Value) -> ir.Value:
        return self._build.op("Sub", 1, mask)

    def _saturated(self, x: ir.Value) -> ir.Value:
        return self._build.clip(x, 0, 1, self._dtype)

    def _choose(self, mask: ir.Value, *choices: ir.Value | None) -> ir.Value:
        """A single zero adds nothing, and is left out."""
        build, terms = self._build, list[ir.Value]()
        for index, choice in enumerate(choices):
            array = constant_value(choice)
            if array is None or array.ndim or array or (index and not terms):
                terms.append(build.op("Mul", self._not(mask) if index else mask, choice))
        return reduce(partial(build.op, "Add"), terms)
