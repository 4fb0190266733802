"""A node's attributes and inputs, as the limits of a target file see them."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import onnx_ir as ir

from tilewise.frontends.onnx.nodes import attributes_of, schema_of
from tilewise.npu.check import surroundings
from tilewise.npu.check.no_effect import without_effect
from tilewise.npu.check.weights import is_norms_weight
from tilewise.npu.graph.constants import constant_value
from tilewise.npu.graph.values import has_fixed_shape, sizes_of
from tilewise.targets.limits import OPERANDS, Argument, Scalar

_MAX_LISTED_VALUES = 64
_WINDOW_RANK = 6


class NodeArguments(Mapping[str, Argument]):
    """By their names in the schema, with a few more that say how the node is used.

    Each is worked out only when a limit asks for it. One that changes nothing is not there.
    """

    def __init__(self, node: ir.Node, is_constant: Callable[[ir.Value], bool]) -> None:
        self._node = node
        self._is_constant = is_constant

    def __iter__(self) -> Iterator[str]:
        return (name for name in (*self._attributes, *self._inputs) if name not in self._idle)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> Argument:
        if name in DERIVED:
            return DERIVED[name](self._node)
        if name == "new_batch" and self._node.op_type == "Expand":
            return Argument((surroundings.makes_a_batch(self._node),))
        if name == "padded" and "auto_pad" in self._attributes:
            return Argument(("auto_pad" not in self._idle,))
        if name.startswith("has_"):  # Even one that changes nothing may stop a compiler.
            return Argument((name.removeprefix("has_") in self._inputs,))
        if name in self._idle:
            raise KeyError(name)
        if name in self._attributes:
            return replace(self._attribute(name), written=name in self._node.attributes)
        return self._input(self._inputs[name])

    @cached_property
    def _inputs(self) -> dict[str, ir.Value]:
        schema = schema_of(self._node)
        names = [formal.name for formal in schema.inputs] if schema else []
        if names and len(self._node.inputs) > len(names):
            # Max's inputs are data_0, data_1 and so on.
            stem = names[-1].removesuffix("_0")
            names += [f"{stem}_{i}" for i in range(1, len(self._node.inputs) - len(names) + 1)]
        pairs = zip(names, self._node.inputs, strict=False)
        return {name: value for name, value in pairs if value is not None}

    @cached_property
    def _attributes(self) -> dict[str, Any]:
        return attributes_of(self._node)

    @cached_property
    def _idle(self) -> set[str]:
        return set(without_effect(self._node, self._attributes, self._inputs))

    def _input(self, value: ir.Value) -> Argument:
        shape = None if value.shape is None else tuple(sizes_of(value))
        constant = self._is_constant(value)
        weight = constant and is_norms_weight(self._node, value)
        argument = Argument(shape=shape, constant=constant, weight=weight)
        array = constant_value(value) if constant else None
        if array is None:
            return argument
        if array.size > _MAX_LISTED_VALUES:
            return replace(argument, shape=array.shape)
        values = tuple(map(_scalar, array.ravel().tolist()))
        return replace(argument, values=values, shape=array.shape)

    def _attribute(self, name: str) -> Argument:
        value = self._attributes[name]
        if name == "to" and value in list(ir.DataType)[1:]:
            value = ir.DataType(value).numpy().name
        if name == "axis" and isinstance(value, int) and value >= 0:
            # Counted from the end, so that -1 means the last axis however it was written.
            data = self._node.inputs[0] if self._node.inputs else None
            if data is None or data.shape is None:
                return Argument()
            value -= len(data.shape)
        items = value if isinstance(value, list | tuple) else [value]
        if not all(isinstance(item, int | float | str | bytes) for item in items):
            return Argument()  # tensors or graphs
        return Argument(tuple(map(_scalar, items)))


def at_rank(rank: int) -> dict[str, Argument]:
    """The arguments of a node that is not yet written, and will have a tensor of this rank."""
    return {"rank": Argument((rank,))}


def _scalar(item: Scalar | bytes) -> Scalar:
    return item.decode(errors="replace") if isinstance(item, bytes) else item


def _operand_type(node: ir.Node) -> Argument:
    data = next(iter(node.inputs[node.op_type == "Where" :]), None)
    if data is None or not data.dtype:
        return Argument()
    return Argument((data.dtype.name.lower(),))


def _highest_rank(node: ir.Node) -> Argument:
    shapes = [value.shape for value in (*node.inputs, *node.outputs) if value is not None]
    ranks = [len(shape) for shape in shapes if shape is not None]
    if ranks and max(ranks) == _WINDOW_RANK and _is_in_a_window_partition(node):
        return Argument((_WINDOW_RANK - 1,))
    return Argument((max(ranks),) if ranks else None)


def _is_in_a_window_partition(node: ir.Node) -> bool:
    """Whether it is in a Reshape, a Transpose and a Reshape from which compilers drop the batch."""
    for middle in (node, *node.predecessors(), *node.successors()):
        ends = [*middle.predecessors(), *middle.successors()]
        if middle.op_type != "Transpose" or [end.op_type for end in ends] != ["Reshape"] * 2:
            continue
        sizes, order = sizes_of(middle.inputs[0]), middle.attributes.get_ints("perm") or ()
        outer = (sizes_of(ends[0].inputs[0]), sizes_of(ends[1].outputs[0]))
        is_inside = len(ends[0].successors()) == 1 and max(map(len, outer)) < len(sizes)
        if is_inside and sizes[0] in (1, None) and 0 in order[:1]:
            return True
    return False


def _area(node: ir.Node) -> Argument:
    """The product of the first input's last two sizes."""
    sizes = [size for size in sizes_of(next(iter(node.inputs), None))[-2:] if size is not None]
    return Argument((sizes[0] * sizes[1],) if len(sizes) == 2 else None)


def _zoom(node: ir.Node) -> Argument:
    """What a Resize's new sizes are to the old ones."""
    before, after = (sizes_of(next(iter(values), None)) for values in (node.inputs, node.outputs))
    pairs = [(old, new) for old, new in zip(before, after, strict=False) if old and new]
    if all(old == new for old, new in pairs):
        return Argument()
    if all(new % old == 0 for old, new in pairs):
        return Argument(("multiple",))
    return Argument(("divisor" if all(old % new == 0 for old, new in pairs) else "fraction",))


def _size(axis: int, node: ir.Node) -> Argument:
    sizes = sizes_of(next(iter(node.inputs), None))
    size = sizes[axis] if len(sizes) > 1 else None
    return Argument(None if size is None else (size,))


def _same_padding(node: ir.Node) -> Argument:
    return Argument((node.attributes.get_string("auto_pad", "").startswith("SAME"),))


def _overhangs(node: ir.Node) -> Argument:
    """Whether a pool's `ceil_mode` adds a window that hangs over the padded edge."""
    given, sizes = node.attributes.get_ints, sizes_of(next(iter(node.inputs), None))[2:]
    if not node.attributes.get_int("ceil_mode") or _same_padding(node).values == (True,):
        return Argument((False,))
    if not sizes or None in sizes:
        return Argument()
    ones = [1] * len(sizes)
    padded = np.array(sizes) + np.reshape(given("pads") or [0, 0] * len(sizes), (2, -1)).sum(0)
    reach = np.subtract(given("kernel_shape") or ones, 1) * (given("dilations") or ones) + 1
    return Argument((bool(((padded - reach) % (given("strides") or ones)).any()),))


def _outgrows(node: ir.Node) -> Argument:
    """Along axes where a pool's window is longer than the map: how much of it a window covers."""
    kernel, sizes = node.attributes.get_ints("kernel_shape") or (), sizes_of(node.inputs[0])[2:]
    pads = node.attributes.get_ints("pads")
    if len(sizes) != len(kernel) or None in sizes:
        return Argument()
    widest = np.reshape(pads, (2, -1)).max(0) if pads else np.floor_divide(kernel, 2)
    is_longer, is_short = np.array(sizes) < kernel, np.array(sizes) > kernel - widest
    return Argument(("some" if any(is_longer & is_short) else "all" if any(is_longer) else "no",))


def _grouping(node: ir.Node) -> Argument:
    groups = node.attributes.get_int("group", 1)
    weights = sizes_of(next(iter(node.inputs[1:]), None))[:2]
    if groups == 1 or not weights:
        return Argument(("none",) if groups == 1 else None)
    return Argument(("depthwise" if weights == [groups, 1] else "groups",))


def _crops(node: ir.Node) -> Argument:
    """Whether a Pad takes something away."""
    pads = node.attributes.get_ints("pads") or constant_value(next(iter(node.inputs[1:]), None))
    return Argument(None if pads is None else (bool(np.less(pads, 0).any()),))


def _picks(node: ir.Node) -> Argument:
    """How many indices a Gather has."""
    indices = next(iter(node.inputs[1:]), None)
    is_known = indices is not None and has_fixed_shape(indices)
    return Argument((math.prod(size or 0 for size in sizes_of(indices)),) if is_known else None)


# What a target file may ask of any node, beside its attributes and inputs.
DERIVED: dict[str, Callable[[ir.Node], Argument]] = {
    OPERANDS: _operand_type,
    "rank": _highest_rank,
    "area": _area,
    "zoom": _zoom,
    "channels": partial(_size, 1),
    "rows": partial(_size, -2),
    "columns": partial(_size, -1),
    "same_padding": _same_padding,
    "overhangs": _overhangs,
    "outgrows": _outgrows,
    "grouping": _grouping,
    "crops": _crops,
    "picks": _picks,
    "shared_input": surroundings.shared_input,
    "column_for_a_conv": surroundings.column_for_a_conv,
    "gates_a_conv": surroundings.gates_a_conv,
    "depthwise_part": surroundings.depthwise_part,
    "reordered": surroundings.reordered,
}
