"""The text of a PyPTO kernel. Names are spelled as in PyPTO's API reference."""

import keyword
import math
from collections.abc import Sequence

from tilewise.codegen.pypto.dialect import Dialect
from tilewise.codegen.pypto.limits import unlisted_use
from tilewise.ir.dtypes import BOOL, FLOAT32, FLOATS, INTEGERS, Array, DType, Shape
from tilewise.ir.names import safe_identifiers
from tilewise.ir.node import CONSTANT, Node, constant_value
from tilewise.ir.shapes import format_extents
from tilewise.ops.traced import CAST, REINTERPRET
from tilewise.schedule.on_chip.placement import Pass
from tilewise.schedule.on_chip.planner import Workload
from tilewise.schedule.on_chip.program import FILL, Footprint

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
}
_BOOL_SPELLINGS = {"bitwise_and": "logical_and", "bitwise_invert": "logical_not"}
_DTYPES = {"float16": "FP16", "bfloat16": "BF16", "float32": "FP32", "float64": "DOUBLE"}
# These read a bare number as float32 or int32, whatever the tensor beside it.
_TYPED_SCALARS = ("where", "full", "minimum", "maximum", "lt", "le", "gt", "ge", "eq", "ne")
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
        names = safe_identifiers((it.name for it in tensors), {*_RESERVED, self._function})
        self._input_names, self._output_names = (
            names[: len(workload.inputs)],
            names[len(workload.inputs) :],
        )
        self._taken = {*names, self._function}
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

    def _write_pass(self, planned: Pass) -> None:
        workload, program, view = self._workload, planned.program, planned.space.view
        self._body.append(f"pypto.set_vec_tile_shapes({', '.join(map(str, planned.grid.tile))})")
        names: dict[Node, str] = {}

        def read(place: int) -> str:
            name, shape = self._input_names[place], workload.inputs[place].shape
            expression = _reshaped(name, shape, view(shape))
            return name if expression == name else self._assign(expression)

        def write(place: int, value: str) -> None:
            shape = workload.outputs[place].shape
            result = _reshaped(value, view(shape), shape)
            self._body.append(f"{self._output_names[place]}[:] = {result}")

        for place, source in program.aliases.items():
            write(place, f"pypto.clone({read(source)})")
        dialect = Dialect(program, program.scalar_values(self._inputs, workload.evaluate))
        translated: dict[Node, Node] = {}
        for kind, node, _, output in planned.allocation.instructions:
            if kind == "load":
                names[node] = read(node.attribute)
            elif kind == "store":
                write(output, names[translated[node]])
            else:
                translated[node] = dialect.translate(node)
                self._write_value(translated[node], names, planned)

    def _write_value(self, node: Node, names: dict[Node, str], planned: Pass) -> None:
        """One node of the program may have become a few."""
        if node.op != CONSTANT and node not in names:
            for arg in node.args:
                self._write_value(arg, names, planned)
            names[node] = self._assign(self._call(node, names, planned))

    def _call(self, node: Node, names: dict[Node, str], planned: Pass) -> str:
        function = _SPELLINGS.get(node.op, node.op)
        if node.args[-1].dtype == BOOL:
            function = _BOOL_SPELLINGS.get(node.op, function)
        if node.op == FILL:
            function = "full" if node.args[0].op == CONSTANT else "expand_clone"
        if (use := unlisted_use(node)) is not None:
            self._unlisted[f"{function} {use}"] = None
        sizes = [it.dtype.itemsize for it in {node, *node.args} if it.op != CONSTANT]
        self.largest_call = max(self.largest_call, sum(sizes) * math.prod(planned.grid.tile))
        operands = [_number(it, function) if it.op == CONSTANT else names[it] for it in node.args]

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
