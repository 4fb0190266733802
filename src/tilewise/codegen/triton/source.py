"""A Triton file: the kernels, and a function that checks its arguments and launches them.

It holds no user's text but safe identifiers and escaped literals.
"""

import keyword
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tilewise._errors import UnsupportedError
from tilewise.codegen.triton.ascend import for_ascend
from tilewise.codegen.triton.kernels import Kernel, KernelWriter, kernels_of
from tilewise.codegen.triton.primitives import TABLES, Helpers, type_of
from tilewise.frontends.python.bindings import Literal
from tilewise.frontends.python.traced_function import TracedFunction
from tilewise.ir.axes import Combine
from tilewise.ir.dtypes import BOOL, DType, Shape
from tilewise.ir.graph import Graph
from tilewise.ir.loops import Space
from tilewise.ir.names import safe_identifiers
from tilewise.ir.node import INPUT, Node
from tilewise.ir.size_text import spelled
from tilewise.ir.symbols import Guard, Size, guessing
from tilewise.ops.along.registry import title_of
from tilewise.ops.reductions.scans import SCANS
from tilewise.ops.traced import PROMOTE
from tilewise.passes.bind import bind
from tilewise.schedule.any_size import lower_for_any_size, needed_guards

FIRST_WORDS = '"""Written by Tilewise'
# In elements: eight for each thread of Triton's four warps.
_GPU_TILE = 1024
# A tile of a reduction across rows still reads runs of this many elements.
_LEAST_RUN = 32
_OWN_NAMES = re.compile(
    r"(v|i|k|size|temporary)\d+|ROWS|COLUMNS|rows|columns|in_rows|in_columns|first|start|tables|device"
    r"|torch|triton|tl|functools|div|bits|pow2|sum|min|max|range|tuple|len|height|width|ValueError"
)

# Each is written only if a line names it.
_SUPPORT = {
    "_fma(": """@triton.jit
def _fma(a, b, c):
    a, b = tl.broadcast(a, b)
    a, c = tl.broadcast(a, c)
    b, c = tl.broadcast(b, c)
    return tl.fma(a, b, c)""",
    "_add(": '''@triton.jit
def _add(total, error, new):
    """The sum, and the error so far. Beside an infinity there is none."""
    rounded = total + new
    part = rounded - total
    lost = (total - (rounded - part)) + (new - part)
    return rounded, tl.where(lost == lost, error + lost, error)''',
    "_product,": """@triton.jit
def _product(a, b):
    return a * b""",
    "_checked(": """def _checked(name, tensor, dtype, rank):
    if getattr(tensor, "dtype", None) != dtype or tensor.ndim != rank:
        raise TypeError(f"{name} must be a tensor of {dtype} with {rank} axes, as it was exported.")
    return tensor.contiguous()""",
    "_number(": """def _number(name, number, dtype, device):
    if not torch.can_cast(torch.result_type(number, number), dtype):
        raise TypeError(f"{name} was exported as {dtype}, which can't hold {number!r}.")
    return torch.full((), number, dtype=dtype, device=device)""",
    "div(": "def div(a, b):\n    return a // max(b, 1)",
    "bits(": "def bits(a):\n    return a.bit_length()",
    "pow2(": "def pow2(a):\n    return 1 << a",
}


class Chip(NamedTuple):
    """What a chip other than a GPU asks for."""

    name: str
    cores: int
    tile: int
    most_elements: int


class Call(NamedTuple):
    """The example: a shape for each argument, or None for a Python number."""

    name: str
    input_names: Sequence[str]
    output_names: Sequence[str]
    shapes: Sequence[Shape | None]
    has_fixed_shapes: bool
    literals: Sequence[Literal]
    # The error for an op along axes, with this message and the op's line.
    refusal: Callable[[Node, str], UnsupportedError]


class _Reserved:
    def __contains__(self, name: object) -> bool:
        return keyword.iskeyword(str(name)) or bool(_OWN_NAMES.fullmatch(str(name)))


def function_name(name: str) -> str:
    return f"{name}_kernel" if name in _Reserved() or name in ("getattr", "TypeError") else name


def triton_source(traced_function: TracedFunction, call: Call, chip: Chip | None = None) -> str:
    for node in traced_function.graph.nodes:
        if node.op in SCANS:
            raise call.refusal(
                node,
                f"{title_of(node)} takes its elements in order, which Triton's scans don't. Export "
                "the parts around it.",
            )
    return _Writer(traced_function.unchecked, call, chip).text()


class _Writer:
    def __init__(self, traced_function: TracedFunction, call: Call, chip: Chip | None) -> None:
        self._traced_function, self._call, self._chip = traced_function, call, chip
        count, shapes = len(call.shapes), [shape or () for shape in call.shapes]
        axes = [(number, axis) for number, shape in enumerate(shapes) for axis in range(len(shape))]
        arrays = safe_identifiers([*call.input_names, *call.output_names], _Reserved())
        wanted = [*arrays, *(f"{arrays[number]}_size{axis}" for number, axis in axes)]
        wanted += safe_identifiers([literal.name for literal in call.literals], _Reserved())
        others = safe_identifiers(wanted)[len(arrays) :]
        self._axis_names = dict(zip(axes, others, strict=False))
        self._literals = dict(zip(others[len(axes) :], call.literals, strict=True))
        self._inputs, self._outputs = arrays[:count], arrays[count:]
        titles: dict[Graph, str] = {}

        def primitives(sizes: Sequence[Shape]) -> Graph:
            if chip:
                return for_ascend(traced_function, sizes, chip.name, titles)
            bound = bind(traced_function.graph, sizes, traced_function.precision)
            return traced_function.expanded(bound, titles)

        self._program = lower_for_any_size(
            traced_function,
            shapes,
            lambda *axis: self._axis_names[axis],
            primitives,
            call.has_fixed_shapes,
        )
        self._helpers = Helpers(titles, selects_int64=chip is None)
        with guessing(self._program.symbols):
            self._kernels = kernels_of(self._program)
        self._names = dict(enumerate(arrays))
        for kernel in self._kernels:
            own = {sink.buffer for member in kernel.members for sink in member.loop.sinks}
            for load in (load for member in kernel.members for load in member.loop.loads):
                is_stored = self._program.buffers[load.buffer].space is Space.HEAP
                if is_stored and load.buffer not in own:
                    self._names.setdefault(
                        load.buffer, f"temporary{len(self._names) - len(arrays)}"
                    )
        # The numbers that `spelled` names, and the sizes that a kernel takes.
        self._operations: dict[int, str] = {}
        self._sizes: dict[str, str] = {}

    def _spelled(self, size: int) -> str:
        return spelled(size, self._operations).replace("*", " * ")

    def _shape(self, shape: Shape) -> str:
        return f"({', '.join(map(self._spelled, shape))}{',' * (len(shape) == 1)})"

    def text(self) -> str:
        name, chip = self._call.name, self._chip
        kernels, launches = [], []
        for number, kernel in enumerate(self._kernels):
            definition, launch = self._kernel(f"_{name}_loops{number}", kernel)
            kernels.append(definition)
            launches += launch
        parts = [*self._helpers.definitions, *kernels, self._function(launches)]
        if words := self._helpers.words:
            rows = "".join(
                f"        {', '.join(map(str, words[n : n + 4]))},\n"
                for n in range(0, len(words), 4)
            )
            tail = "    return torch.tensor(words, device=device)"
            head = (
                '@functools.cache\ndef _tables(device):\n    """The bits of the ops\' constants."""'
            )
            parts.insert(
                0,
                f"{head}\n    words = [\n{rows}    ]\n{tail}",
            )
        support = [
            text
            for mark, text in _SUPPORT.items()
            if any(re.search(rf"\b{re.escape(mark)}", part) for part in parts)
        ]
        what = f"Triton on {chip.name}. It has not run on that chip" if chip else "Triton"
        imports = (
            "import functools\n\n" * bool(words)
            + "import torch\nimport triton\nimport triton.language as tl"
        )
        precision = self._traced_function.precision
        head = f'{FIRST_WORDS} at precision "{precision}", for {what}."""\n\n{imports}'
        return "\n\n\n".join([head, *support, *parts]) + "\n"

    def _kernel(self, name: str, kernel: Kernel) -> tuple[str, list[str]]:
        """Its definition, and the lines that launch it."""
        chip, sizes = self._chip, dict[str, None]()

        def size(number: int) -> str:
            text = self._spelled(number)
            if isinstance(number, Size):
                if not text.isidentifier():
                    text = self._sizes.setdefault(text, f"size{len(self._sizes)}")
                sizes[text] = None
            return text

        index_type = "tl.int32" if chip else "tl.int64"
        writer = KernelWriter(self._program, kernel, self._helpers, self._names, size, index_type)
        with guessing(self._program.symbols):
            lines = list(writer.lines())
        count, tile = size(math.prod(kernel.rows)), chip.tile if chip else _GPU_TILE
        parameters = ", ".join([*writer.pointers, *sizes])
        head = f"@triton.jit\ndef {name}({parameters}, ROWS: tl.constexpr, COLUMNS: tl.constexpr):"
        longest = ", ".join(
            [str(_LEAST_RUN if chip else 1), *dict.fromkeys(map(self._spelled, kernel.columns))]
        )
        widest = max(1, tile // _LEAST_RUN) if kernel.has_strided_columns else tile
        width = f"min(triton.next_power_of_2(max({longest})), {widest})" if kernel.columns else "1"
        grid = f"min(triton.cdiv({count}, height), {chip.cores if chip else 2**31 - 1})"
        # A product and a sum that were fused would round once where the CPU rounds twice.
        options = "ROWS=height, COLUMNS=width" + ", enable_fp_fusion=False" * (not chip)
        launch = [
            f"width = {width}",
            f"height = {f'{tile} // width' if kernel.rows else 1}",
            f"if {count}:",
            f"    {name}[({grid},)](",
            f"        {parameters}, {options}",
            "    )",
        ]
        return "\n".join([head, *(f"    {line}".rstrip() for line in lines)]), launch

    def _function(self, launches: Sequence[str]) -> str:
        program, inputs = self._program, self._inputs
        sizes, checks = list(self._sizes_of_arguments()), list(self._checks())
        arrays = [
            f"{name} = torch.empty({self._shape(buffer.shape)}, {_placed(buffer.dtype)})"
            for number, name in self._names.items()
            if (buffer := program.buffers[number]).space is not Space.ARGUMENT
        ]
        if self._chip:
            largest = f"max(tensor.numel() for tensor in ({', '.join(self._names.values())},))"
            arrays += _raising(
                f"{largest} > {self._chip.most_elements}",
                "A tensor has too many elements for this chip.",
            )
        numbers = [
            text.replace("sum(", "sum((", 1) + ")" if " = sum(" in text else text
            for text in self._operations.values()
        ]
        lines = [
            *self._arguments(),
            *sizes,
            *numbers,
            *checks,
            *(f"{name} = {text}" for text, name in self._sizes.items()),
            *arrays,
            *[f"{TABLES} = _tables(device)"] * bool(self._helpers.words),
            *launches,
            f"return {', '.join(self._outputs)}",
        ]
        parameters = list(inputs)
        for name, literal in reversed(self._literals.items()):
            parameters.insert(literal.place, name)
            test = "is not" if literal.text == "None" else "!="
            message = f"This was exported for another {name}. Export it again with this one."
            lines[:0] = _raising(f"{name} {test} {literal.text}", message)
        return "\n    ".join([f"def {self._call.name}({', '.join(parameters)}):", *lines])

    def _arguments(self) -> Iterator[str]:
        given = list(zip(self._inputs, self._call.shapes, self._program.buffers, strict=False))
        tensors = [(name, buffer) for name, shape, buffer in given if shape is not None]
        if not tensors:
            raise UnsupportedError(
                "A Triton function needs a tensor, to know its device. Pass an array."
            )
        graph, program = self._traced_function.graph, self._program
        results = {buffer.shape for buffer in program.buffers_in(Space.RESULT)}
        with guessing(program.symbols):
            whole = [
                name
                for place, (name, shape, buffer) in enumerate(given)
                if shape and results == {buffer.shape}
                if all(graph.sources[node] >> place & 1 for node in graph.outputs)
            ]
        if len(whole) > 1 and not self._traced_function.axis_ops:
            yield f"{', '.join(whole)} = torch.broadcast_tensors({', '.join(whole)})"
        for name, buffer in tensors:
            dtype, rank = _torch(buffer.dtype), len(buffer.shape)
            yield f'{name} = _checked("{name}", {name}, {dtype}, {rank})'
        yield f"device = {max(tensors, key=lambda tensor: len(tensor[1].shape))[0]}.device"
        for step in self._traced_function.narrowed:
            if step.op == PROMOTE and step.args[0].op == INPUT:
                name, limits = self._inputs[step.args[0].attribute], np.iinfo(step.dtype)
                fits = f"{limits.min} <= {name} <= {limits.max}"
                yield from _raising(f"not {fits}", f"{name} must fit {step.dtype}.")
        for name, shape, buffer in given:
            if shape is None:
                yield f'{name} = _number("{name}", {name}, {_placed(buffer.dtype)})'
            elif not shape:
                yield f"{name} = {name}.to(device)"

    def _sizes_of_arguments(self) -> Iterator[str]:
        for (number, axis), name in self._axis_names.items():
            if self._spelled(self._program.buffers[number].shape[axis]) == name:
                yield f"{name} = {self._inputs[number]}.shape[{axis}]"

    def _checks(self) -> Iterator[str]:
        for number, name in enumerate(self._inputs):
            shape = self._program.buffers[number].shape
            own = (self._axis_names[number, axis] for axis in range(len(shape)))
            if list(map(self._spelled, shape)) != list(own):
                wanted = self._shape(shape)
                yield from _raising(
                    f"{name}.shape != {wanted}",
                    f"{name} must have the shape {{{wanted}}}, not {{tuple({name}.shape)}}.",
                )
        conditions = [
            text for guard in needed_guards(self._program) if (text := self._condition(guard))
        ]
        for kernel in self._kernels:
            for loop, _, axis in kernel.members:
                is_extreme = any(sink.combine in (Combine.MAX, Combine.MIN) for sink in loop.sinks)
                if is_extreme and axis is not None and isinstance(loop.extents[axis], Size):
                    conditions.append(f"1 <= {self._spelled(loop.extents[axis])}")
                # An axis that is read at one place, or by a gather, must have an element.
                conditions += (
                    f"1 <= {self._spelled(size)}"
                    for load in loop.loads
                    for index, size in zip(
                        load.index, self._program.buffers[load.buffer].shape, strict=True
                    )
                    if isinstance(size, Size) and not index.steps
                )
        for text in dict.fromkeys(conditions):
            # The reader of the message knows the arguments' sizes, and none of the others.
            is_plain = not re.search(r"\bk\d+\b", text)
            which = text if is_plain else "other sizes, which take other loops"
            yield from _raising(
                f"not {text}", f"This was exported for {which}. Export it again with these."
            )

    def _condition(self, guard: Guard) -> str | None:
        first, second, low, high, _ = guard
        text = self._spelled(first - second)
        if low == high:
            return f"{text} == {low}"
        if (low, high) == (0, math.inf) and text in self._axis_names.values():
            return None
        return " <= ".join(
            str(part) for part in (low, text, high) if part not in (-math.inf, math.inf)
        )


def _raising(condition: str, message: str) -> list[str]:
    return [f"if {condition}:", f'    raise ValueError({"f" * ("{" in message)}"{message}")']


def _torch(dtype: DType) -> str:
    return "torch.bool" if dtype == BOOL else type_of(dtype).replace("tl.", "torch.")


def _placed(dtype: DType) -> str:
    return f"dtype={_torch(dtype)}, device=device"
