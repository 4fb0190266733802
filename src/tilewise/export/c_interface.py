"""From a signature and example arguments to the parameters of a C function."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilewise._errors import BadValueError, UnsupportedError
from tilewise.backends.cpu.c_function import CFunction, Source
from tilewise.export.c_names import parameter_names
from tilewise.export.naming import Naming
from tilewise.ir.dtypes import DType, Shape
from tilewise.runtime.signature import Part, Signature
from tilewise.schedule.layout import collapse, dense_layout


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


def c_interface(signature: Signature, shapes: Sequence[Shape], naming: Naming) -> CInterface:
    part = _only_part(signature, shapes)
    inputs = list(dict.fromkeys(it for it in naming.arguments if it not in naming.constants))
    position = {name: place for place, name in enumerate(inputs)}

    def spans_result(place: int) -> bool:
        is_scalar = not shapes[place] and bool(part.shape)
        is_constant = naming.arguments[place] in naming.constants
        return math.prod(shapes[place]) == math.prod(part.shape) and not (is_scalar or is_constant)

    def strides(dtype: DType, shape: Shape) -> Shape:
        return dense_layout(dtype, shape, range(len(shape))).strides_over(part.shape)

    dtypes = [operand.dtype for operand in signature.operands]
    repeating = [place for place in part.inputs if not spans_result(place)]
    spread = [strides(dtypes[place], shapes[place]) for place in repeating]
    extents, collapsed = collapse(part.shape, [strides(np.dtype("u1"), part.shape), *spread])
    patterns = dict(zip(repeating, collapsed[1:], strict=True))

    def home(place: int) -> int | bytes:
        name = naming.arguments[place]
        if name in position:
            return position[name]
        return np.asarray(naming.constants[name], dtypes[place]).tobytes()

    sources = [Source(home(place), patterns.get(place)) for place in part.inputs]
    sources += [Source(len(inputs) + output) for output in part.outputs]

    names = parameter_names([*inputs, *naming.outputs])
    declared = {name: dtypes[place] for place, name in enumerate(naming.arguments)}
    read_as = {
        naming.arguments[place]: shapes[place] if place in patterns else None
        for place in part.inputs
    }
    parameters = [
        Parameter(identifier, declared[name], False, read_as.get(name), name in read_as)
        for name, identifier in zip(inputs, names, strict=False)
    ]
    results = zip(names[len(inputs) :], part.graph.outputs, strict=True)
    parameters += [Parameter(identifier, node.dtype, True) for identifier, node in results]
    return CInterface(
        parameters,
        CFunction(part.graph, sources, extents, len(parameters)),
        part.shape if any(map(any, patterns.values())) else None,
    )


def _only_part(signature: Signature, shapes: Sequence[Shape]) -> Part:
    parts = signature.parts(signature.output_shapes(shapes))
    if len(parts) > 1:
        raise UnsupportedError(
            f"The results have the shapes {', '.join(str(part.shape) for part in parts)}, but a C "
            "function has one count. Export the results of each shape on their own."
        )
    if 0 in parts[0].shape:
        raise BadValueError(
            f"The results' shape {parts[0].shape} is empty, so it doesn't show which inputs are "
            "broadcast. Export with a shape that has elements."
        )
    return parts[0]
