"""From a traced function and example shapes to the parameters of a C function."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import combinations
from typing import NamedTuple

import numpy as np

from tilewise._errors import BadValueError, TilewiseError, UnsupportedError
from tilewise.codegen.c.function import CFunction
from tilewise.codegen.c.names import parameter_names
from tilewise.frontends.python.traced_function import TracedFunction
from tilewise.ir.dtypes import Array, DType, Shape
from tilewise.ir.graph import positions
from tilewise.ir.layout import Layout, dense_layout
from tilewise.ir.loops import Buffer, Program, Space, leaves
from tilewise.ir.symbols import ALLOCATED, GIVEN, Symbols
from tilewise.schedule.pipeline import EXPORTED_C, Operands, lower_for

# Loops that are not tiled are right at any size, so this only says what they are to be quick at.
_USUAL_BATCH = 2**20
# Of more inputs than these, trying each subset would take too long.
_MOST_TRIED = 8


class Parameter(NamedTuple):
    name: str
    dtype: DType
    is_output: bool
    # The shape of a broadcast input. None: it has `count` elements.
    shape: Shape | None = None
    is_used: bool = True
    # Where it has a shape: whether a batch has one such array after another.
    is_batched: bool = False


class CInterface(NamedTuple):
    parameters: Sequence[Parameter]
    function: CFunction
    # The results' shape, where the function depends on it.
    shape: Shape | None
    may_overlap: bool = True
    clamps_indices: bool = False


def c_interface(
    traced_function: TracedFunction,
    shapes: Sequence[Shape],
    input_names: Sequence[str],
    output_names: Sequence[str],
    constants: Mapping[str, Array],
) -> CInterface:
    """Arguments of one name are views of one array, and share a parameter."""
    if traced_function.axis_ops:
        return _along_axes(traced_function, shapes, input_names, output_names, constants)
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
    program = _lowered(traced_function, symbols, layouts, out, GIVEN)
    parameters = [
        Parameter(name, dtype, False, None if place in counted else shapes[place], place in used)
        for place, (name, dtype) in enumerate(zip(input_names, dtypes, strict=True))
    ]
    results = zip(output_names, out, strict=True)
    parameters += [Parameter(name, layout.dtype, True) for name, layout in results]
    declared, sources = _declared(parameters, constants)
    function = CFunction(program, batch, math.prod(one), sources, len(declared))
    return CInterface(declared, function, shape if has_sizes else None)


def _along_axes(
    traced_function: TracedFunction,
    shapes: Sequence[Shape],
    input_names: Sequence[str],
    output_names: Sequence[str],
    constants: Mapping[str, Array],
) -> CInterface:
    """The program is for the example's very sizes, and a batch runs it once for each item."""
    graph, results = traced_function.graph, traced_function.result_shapes(shapes)
    _require_elements(results[0])
    layouts = [
        dense_layout(node.dtype, own) for node, own in zip(graph.inputs, shapes, strict=True)
    ]
    out = [dense_layout(node.dtype, own) for node, own in zip(graph.outputs, results, strict=True)]
    unchecked = traced_function.unchecked
    program = _lowered(unchecked, Symbols(), layouts, out, ALLOCATED)
    given = [place for place, name in enumerate(input_names) if name not in constants]
    batched = _batched(traced_function, shapes, given)
    used = {access.buffer for leaf in leaves(program.body) for access in leaf.loads}
    parameters = [
        Parameter(name, dtype, place >= len(layouts), shape, place >= len(layouts) or place in used)
        for place, (name, (dtype, shape, _)) in enumerate(
            zip((*input_names, *output_names), (*layouts, *out), strict=True)
        )
    ]
    parameters = [
        one._replace(is_batched=one.is_output or place in batched)
        for place, one in enumerate(parameters)
    ]
    steps = [one.is_batched * math.prod(one.shape or ()) * one.dtype.itemsize for one in parameters]
    declared, sources = _declared(parameters, constants)
    function = CFunction(program, None, math.prod(results[0]), sources, len(declared), steps)
    return CInterface(declared, function, results[0], False, unchecked.graph is not graph)


def _batched(
    traced_function: TracedFunction, shapes: Sequence[Shape], given: Sequence[int]
) -> list[int]:
    """The inputs whose first axis is the first output's. If there are none, the largest."""
    first = traced_function.result_shapes(shapes)[0]
    alike = [place for place in given if first and shapes[place][:1] == first[:1]]
    rank = max((len(shapes[place]) for place in alike), default=0)

    def doubles(places: Sequence[int]) -> bool:
        doubled = [(2 * own[0], *own[1:]) if n in places else own for n, own in enumerate(shapes)]
        with suppress(TilewiseError):
            return traced_function.result_shapes(doubled)[0] == (2 * first[0], *first[1:])
        return False

    for places in filter(None, (alike, [place for place in alike if len(shapes[place]) == rank])):
        if doubles(places):
            # A table may have that length by chance. A batch of one shows nothing: it broadcasts.
            for size in (
                range(1, len(places)) if first[0] > 1 and len(places) <= _MOST_TRIED else ()
            ):
                if fewer := next(filter(doubles, combinations(places, size)), None):
                    return list(fewer)
            return places
    most = max((math.prod(shapes[place]) for place in given), default=0)
    return [place for place in given if shapes[place] and math.prod(shapes[place]) == most]


def _lowered(
    traced_function: TracedFunction,
    symbols: Symbols,
    arguments: Sequence[Layout],
    out: Sequence[Layout],
    level_of_results: int,
) -> Program:
    """Results whose addresses are ALLOCATED count as new, and so overlap nothing."""
    buffers = [
        Buffer(space, *layout, symbols.symbol(f"{space}{number}", level=level))
        for space, level, layouts in (
            (Space.ARGUMENT, GIVEN, arguments),
            (Space.RESULT, level_of_results, out),
        )
        for number, layout in enumerate(layouts)
    ]
    operands = Operands([*arguments, *out], [None] * len(buffers))
    return lower_for(traced_function, Program(symbols, (), buffers), operands, EXPORTED_C)


def _declared(
    arrays: Sequence[Parameter], constants: Mapping[str, Array]
) -> tuple[list[Parameter], list[int | bytes]]:
    """The function's parameters, under safe names, and where each of the arrays comes from."""
    inputs: dict[str, Parameter] = {}
    for array in arrays:
        if not (array.is_output or array.name in constants):
            inputs[array.name] = array if array.is_used else inputs.get(array.name, array)
    outputs = [array for array in arrays if array.is_output]
    places = {name: place for place, name in enumerate(inputs)}
    sources: list[int | bytes] = [
        places[name] if name in places else np.asarray(constants[name], dtype).tobytes()
        for name, dtype, is_output, *_ in arrays
        if not is_output
    ]
    sources += range(len(inputs), len(inputs) + len(outputs))
    declared = [*inputs.values(), *outputs]
    names = parameter_names(one.name for one in declared)
    return [one._replace(name=name) for one, name in zip(declared, names, strict=True)], sources


def _only_shape(traced_function: TracedFunction, shapes: Sequence[Shape]) -> Shape:
    [shape, *others] = distinct = list(dict.fromkeys(traced_function.result_shapes(shapes)))
    if others:
        raise UnsupportedError(
            f"The results have the shapes {', '.join(map(str, distinct))}, but a C function has "
            "one count. Export the results of each shape on their own."
        )
    _require_elements(shape)
    return shape


def _require_elements(shape: Shape) -> None:
    if 0 in shape:
        raise BadValueError(
            f"The results' shape {shape} is empty, so it doesn't show which inputs are "
            "broadcast. Export with a shape that has elements."
        )
