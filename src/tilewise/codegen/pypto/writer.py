"""The text of a PyPTO kernel. Names are spelled as in PyPTO's API reference."""

import keyword
import math
from collections.abc import Sequence

from tilewise.codegen.pypto.dialect import Dialect
from tilewise.codegen.pypto.joins import NotASliceError, as_boxes, joined
from tilewise.codegen.pypto.limits import unlisted_use
from tilewise.ir.axes import REDUCE
from tilewise.ir.dtypes import BOOL, FLOAT32, FLOATS, INTEGERS, Array, DType, Shape
from tilewise.ir.index_map import box_shape
from tilewise.ir.names import safe_identifiers
from tilewise.ir.node import CONSTANT, Node, constant_value
from tilewise.ir.shapes import format_extents
from tilewise.ops.traced import CAST, REINTERPRET
from tilewise.schedule.grid import leading_tile
from tilewise.schedule.on_chip.placement import Pass
from tilewise.schedule.on_chip.program import COUNT, FILL, Footprint, op_name
from tilewise.schedule.on_chip.windows import Window
from tilewise.schedule.on_chip.workload import Workload
from tilewise.targets.tile_rules import round_up

FIRST_WORDS = '"""A PyPTO kernel for'

_SPELLINGS = {
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "floor_divide": "floor_div",
    "negative": "neg",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
    "equal": "eq",
    "not_equal": "ne",
    "bitwise_invert": "bitwise_not",
    "duplicate": "clone",
    "max": "amax",
    "min": "amin",
}
_BOOL_SPELLINGS = {"bitwise_and": "logical_and", "bitwise_invert": "logical_not"}
_DTYPES = {"float16": "FP16", "bfloat16": "BF16", "float32": "FP32", "float64": "DOUBLE"}
# These read a bare number as float32 or int32, whatever the tensor beside it.
_TYPED_SCALARS = ("where", "full", "minimum", "maximum", "lt", "le", "gt", "ge", "eq", "ne")
# In elements, for a concat: it only copies, and has no tile in the plan.
_JOINED_TILE = 4096
_RESERVED = {*keyword.kwlist, "pypto", "float"}


def _dtype(dtype: DType) -> str:
    return f"pypto.DT_{_DTYPES.get(dtype.name, dtype.name.upper())}"


def _number(node: Node, function: str) -> str:
    value = constant_value(node)
    text = repr(float(value) if node.dtype in FLOATS else int(value))
    if node.dtype in FLOATS and not math.isfinite(value):
        text = f'float("{text}")'
    if function in _TYPED_SCALARS and node.dtype != FLOAT32:
        return f"pypto.Element({_dtype(node.dtype)}, {text})"
    return text


def _reshaped(name: str, shape: Shape, wanted: Shape) -> str:
    shape, wanted = shape or (1,), wanted or (1,)
    return name if shape == wanted else f"pypto.reshape({name}, {list(wanted)})"


class Writer:
    def __init__(self, workload: Workload, name: str, inputs: Sequence[Array]) -> None:
        """Of `inputs`, only the scalars are read."""
        self._workload = workload
        self._inputs = inputs
        is_usable = name.isascii() and name.isidentifier() and name not in _RESERVED
        self._function = name if is_usable else safe_identifiers([name], _RESERVED)[0]
        tensors = [*workload.inputs, *workload.outputs]
        names = safe_identifiers((tensor.name for tensor in tensors), {*_RESERVED, self._function})
        self._input_names, self._output_names = (
            names[: len(workload.inputs)],
            names[len(workload.inputs) :],
        )
        self._taken = {*names, self._function}
        # By the numbers that windows have: the name and shape of each tensor that can be read.
        self._tensors = {n: (names[n], own.shape) for n, own in enumerate(workload.inputs)}
        # For the others, each part so far: its window and extents, and its value's name and shape.
        self._parts: dict[int, list[tuple[Window, Shape, str, Shape]]] = {}
        self._tile: Shape = ()
        self._temporaries = 0
        self._body: list[str] = []
        self._unlisted: dict[str, None] = {}
        # The bytes of one call's operands and result, of those written so far.
        self.largest_call = 0

    @property
    def warnings(self) -> list[str]:
        if not self._unlisted:
            return []
        listed = ", ".join(self._unlisted)
        return [
            f"PyPTO's reference does not list these for every chip, so it may refuse: {listed}."
        ]

    def source(self, passes: Sequence[Pass], chip: str) -> str:
        for planned in passes:
            self._write_pass(planned)
        workload = self._workload
        tensors = zip(
            (*self._input_names, *self._output_names),
            (*workload.inputs, *workload.outputs),
            (*workload.graph.inputs, *workload.graph.outputs),
            strict=True,
        )
        parameters, described = [], []
        for place, (name, tensor, node) in enumerate(tensors):
            if tensor.is_scalar:
                described.append(f"{name}: no parameter, but fixed at {self._inputs[place].item()}")
                continue
            role = "input" if place < len(workload.inputs) else "output"
            shape = format_extents(tensor.shape or (1,))
            described.append(f"{name}: {role}, {node.dtype.name}, {shape}")
            parameters.append(f"    {name}: pypto.Tensor([], {_dtype(node.dtype)}),")
        [chip] = safe_identifiers([chip])
        lines = [
            f"{FIRST_WORDS} {chip.replace('_', '-')}, written by Tilewise.",
            "",
            "It has not run on a chip. The tile shape was planned for these tensors:",
            "",
            *(f"    {line}" for line in described),
            '"""',
            "",
            "import pypto",
            "",
            "",
            "@pypto.frontend.jit",
            f"def {self._function}(",
            *parameters,
            "):",
            *(f"    {line}" for line in self._body),
        ]
        return "\n".join(lines) + "\n"

    def _assign(self, expression: str) -> str:
        while True:
            self._temporaries += 1
            name = f"t{self._temporaries}"
            if name not in self._taken:
                self._body.append(f"{name} = {expression}")
                return name

    def _set_tile(self, tile: Shape) -> None:
        if tile != self._tile:
            self._body.append(f"pypto.set_vec_tile_shapes({', '.join(map(str, tile))})")
        self._tile = tile

    def _in_shape(self, name: str, shape: Shape, wanted: Shape) -> str:
        expression = _reshaped(name, shape, wanted)
        return name if expression == name else self._assign(expression)

    def _write_pass(self, planned: Pass) -> None:
        workload, program, extents = self._workload, planned.program, planned.grid.shape
        self._set_tile(planned.grid.tile)
        for output, source in planned.aliases.items():
            result = self._output_names[output - len(workload.inputs)]
            self._body.append(f"{result}[:] = pypto.clone({self._input_names[source]})")
        dialect = Dialect(program, extents, program.scalar_values(self._inputs, workload.evaluate))
        names: dict[Node, str] = {}
        translated: dict[Node, Node] = {}
        for kind, node, _, window in planned.allocation.instructions:
            shape = program.footprints[node].shape(extents)
            if kind == "load":
                names[node] = self._read(node.attribute, planned, shape)
            elif window is not None:
                self._write(window, planned, names[translated[node]], shape)
            else:
                translated[node] = dialect.translate(node)
                self._write_value(translated[node], names, planned)

    def _read(self, window: Window, planned: Pass, wanted: Shape) -> str:
        (name, held), extents = self._tensors[window.tensor], planned.grid.shape
        shape = planned.tensors[window.tensor].shape
        if window.is_whole(extents, shape):
            return self._in_shape(name, held, wanted)
        shape, [box] = as_boxes(shape, [(window, extents)])
        lengths, starts = box_shape(box), [span.start for span in box]
        view = f"pypto.view({self._in_shape(name, held, shape)}, {list(lengths)}, {starts})"
        return self._in_shape(self._assign(view), lengths, wanted)

    def _write(self, window: Window, planned: Pass, name: str, held: Shape) -> None:
        """A tensor is made once all of its parts are there."""
        tensor, parts = planned.tensors[window.tensor], self._parts.setdefault(window.tensor, [])
        parts.append((window, planned.grid.shape, name, held))
        if sum(math.prod(shape) for *_, shape in parts) < math.prod(tensor.shape):
            return
        if len(parts) > 1:
            held, boxes = as_boxes(tensor.shape, [part[:2] for part in parts])
            pieces = [
                (box, self._in_shape(own, shape, box_shape(box)))
                for box, (*_, own, shape) in zip(boxes, parts, strict=True)
            ]
            rules = planned.program.rules
            if tensor.dtype == BOOL or len(held) > rules.max_rank:
                self._unlisted[f"concat of {tensor.dtype.name} in {len(held)} axes"] = None
            padded = (*held[:-1], round_up(held[-1], rules.alignment // tensor.dtype.itemsize))
            self._set_tile(leading_tile(padded, _JOINED_TILE))
            name = joined(pieces, self._concat)
        elif not window.is_whole(planned.grid.shape, tensor.shape):
            raise NotASliceError
        if tensor.is_temporary:
            self._tensors[window.tensor] = name, held
        else:
            result = self._output_names[window.tensor - len(self._workload.inputs)]
            self._body.append(f"{result}[:] = {_reshaped(name, held, tensor.shape)}")

    def _concat(self, names: Sequence[str], axis: int) -> str:
        return self._assign(f"pypto.concat([{', '.join(names)}], {axis})")

    def _count(self, node: Node, planned: Pass) -> str:
        """The sum of a range along each axis. PyPTO makes one with a tile of one axis."""
        (_, first, steps), extents, total = node.attribute, planned.grid.shape, None
        for axis, step in enumerate(steps):
            if step:
                length = extents[axis]
                self._set_tile(
                    (
                        round_up(
                            planned.grid.tile[axis],
                            planned.program.rules.alignment // node.dtype.itemsize,
                        ),
                    )
                )
                line = self._assign(f"pypto.arange({first}, {first + length * step}, {step})")
                self._set_tile(planned.grid.tile)
                shape = tuple(length if n == axis else 1 for n in range(len(extents)))
                line, first = self._in_shape(line, (length,), shape), 0
                total = self._assign(f"pypto.add({total}, {line})") if total else line
        assert total is not None
        return total

    def _write_value(self, node: Node, names: dict[Node, str], planned: Pass) -> None:
        """One node of the program may have become a few."""
        if node.op == COUNT and node not in names:
            names[node] = self._count(node, planned)
        elif node.op != CONSTANT and node not in names:
            for arg in node.args:
                self._write_value(arg, names, planned)
            self._set_tile(planned.grid.tile)
            names[node] = self._assign(self._call(node, names, planned))

    def _call(self, node: Node, names: dict[Node, str], planned: Pass) -> str:
        function = _SPELLINGS.get(op_name(node), op_name(node))
        if node.args[-1].dtype == BOOL:
            function = _BOOL_SPELLINGS.get(node.op, function)
        if node.op == FILL:
            function = "full" if node.args[0].op == CONSTANT else "expand_clone"
        if (use := unlisted_use(node)) is not None:
            self._unlisted[f"{function} {use}"] = None
        sizes = [one.dtype.itemsize for one in {node, *node.args} if one.op != CONSTANT]
        self.largest_call = max(self.largest_call, sum(sizes) * math.prod(planned.grid.tile))
        operands = [
            _number(arg, function) if arg.op == CONSTANT else names[arg] for arg in node.args
        ]

        rules = planned.program.rules
        rule = rules.find(node.op, node.dtype)
        if node.op == FILL:
            shape = str(
                list(Footprint(node.dtype.itemsize, node.attribute).shape(planned.grid.shape))
            )
            if function == "full":
                operands = [shape, *operands, _dtype(node.dtype)]
            else:
                operands.append(shape)
        elif node.op == REDUCE:
            operands += [str(node.attribute.axis), "keepdim=True"]
        elif node.op == REINTERPRET:
            function, operands = "view", [*operands, f"dtype={_dtype(node.dtype)}"]
        elif node.op == CAST:
            operands += _cast_options(node)
        elif rule and rule.precision_flag and rules.high_precision:
            mode = "INTRINSIC" if node.attribute == "fast" else "HIGH_PRECISION"
            operands.append(f"pypto.PrecisionType.{mode}")
        return f"pypto.{function}({', '.join(operands)})"


def _cast_options(node: Node) -> list[str]:
    source, dtype = node.args[0].dtype, node.dtype
    options = [_dtype(dtype)]
    is_exact = source.itemsize < dtype.itemsize and dtype in FLOATS
    if not is_exact and not (source in INTEGERS and dtype in INTEGERS):
        options.append(f"pypto.CastMode.CAST_{node.attribute.upper()}")
    if source in FLOATS and dtype in INTEGERS:
        options.append("satmode=pypto.SaturationMode.ON")
    return options
