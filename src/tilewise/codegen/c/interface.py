"""From a traced function and example shapes to the parameters of a C function."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tilewise._errors import BadValueError, UnsupportedError
from tilewise.codegen.c.function import CFunction
from tilewise.codegen.c.names import parameter_names
from tilewise.frontends.python.traced_function import TracedFunction
from tilewise.ir.dtypes import Array, DType, Shape
from tilewise.ir.graph import positions
from tilewise.ir.layout import dense_layout
from tilewise.ir.loops import Buffer, Program, Space
from tilewise.ir.symbols import Symbols
from tilewise.schedule.pipeline import EXPORTED_C, Operands, lower_for

# Loops that are not tiled are right at any size, so this only says what they are to be quick at.
_USUAL_BATCH = 2**20


class Parameter(NamedTuple):
    name: str
    dtype: DType
    is_output: bool
    # The shape of a broadcast input. None: it has `count` elements.
    shape: Shape | None = None
    is_used: bool = True


class CInterface(NamedTuple):
    parameters: Sequence[Parameter]
    function: CFunction
    # The results' shape, where the function depends on it.
    shape: Shape | None


def c_interface(
    traced_function: TracedFunction,
    shapes: Sequence[Shape],
    input_names: Sequence[str],
    output_names: Sequence[str],
    constants: Mapping[str, Array],
) -> CInterface:
    """Arguments of one name are views of one array, and share a parameter."""
    shape = _only_shape(traced_function, shapes)
    dtypes = [operand.dtype for operand in traced_function.operands]
    counted = {
        place
        for place, (name, own) in enumerate(zip(input_names, shapes, strict=True))
        if math.prod(own) == math.prod(shape) and (own or not shape) and name not in constants
    }
    used = positions(traced_function.graph.needs(range(len(traced_function.graph.outputs))))
    has_sizes = any(math.prod(shapes[place]) > 1 for place in used if place not in counted)
    one = shape if has_sizes else ()
    symbols = Symbols()
    batch = symbols.symbol("batch", _USUAL_BATCH)
    layouts = [
        dense_layout(
            dtype, (batch, *one) if place in counted else own if has_sizes and place in used else ()
        )
        for place, (dtype, own) in enumerate(zip(dtypes, shapes, strict=True))
    ]
    out = [dense_layout(node.dtype, (batch, *one)) for node in traced_function.graph.outputs]
    buffers = [
        Buffer(
            Space.ARGUMENT if n < len(layouts) else Space.RESULT,
            *layout,
            symbols.symbol(f"address{n}"),
        )
        for n, layout in enumerate((*layouts, *out))
    ]
    operands = Operands([*layouts, *out], [None] * len(buffers))
    program = lower_for(traced_function, Program(symbols, (), buffers), operands, EXPORTED_C)

    inputs = list(dict.fromkeys(name for name in input_names if name not in constants))
    position = {name: place for place, name in enumerate(inputs)}
    sources: list[int | bytes] = [
        position[name] if name in position else np.asarray(constants[name], dtype).tobytes()
        for name, dtype in zip(input_names, dtypes, strict=True)
    ]
    sources += range(len(inputs), len(inputs) + len(out))

    read_as = {input_names[place]: None if place in counted else shapes[place] for place in used}
    declared = dict(zip(input_names, dtypes, strict=True))
    names = parameter_names([*inputs, *output_names])
    parameters = [
        Parameter(identifier, declared[name], False, read_as.get(name), name in read_as)
        for name, identifier in zip(inputs, names, strict=False)
    ]
    results = zip(names[len(inputs) :], out, strict=True)
    parameters += [Parameter(identifier, layout.dtype, True) for identifier, layout in results]
    function = CFunction(program, batch, math.prod(one), sources, len(parameters))
    return CInterface(parameters, function, shape if has_sizes else None)


def _only_shape(traced_function: TracedFunction, shapes: Sequence[Shape]) -> Shape:
    [shape, *others] = distinct = list(dict.fromkeys(traced_function.result_shapes(shapes)))
    if others:
        raise UnsupportedError(
            f"The results have the shapes {', '.join(map(str, distinct))}, but a C function has "
            "one count. Export the results of each shape on their own."
        )
    if 0 in shape:
        raise BadValueError(
            f"The results' shape {shape} is empty, so it doesn't show which inputs are "
            "broadcast. Export with a shape that has elements."
        )
    return shape
