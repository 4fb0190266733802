"""The C header of an exported object. It holds no user's text but safe identifiers."""

import math
import textwrap

from tilewise.codegen.c.interface import CInterface, Parameter
from tilewise.codegen.llvm.machine import Machine
from tilewise.ir.dtypes import BOOL, FLOAT32, FLOAT64, HALVES, INT4, Shape

_C_TYPES = {
    FLOAT32: "float",
    FLOAT64: "double",
    BOOL: "bool",
    INT4: "int8_t",
    **dict.fromkeys(HALVES, "uint16_t"),
}

_HEADER = """\
/* Written by Tilewise for {name}.o: {machine}, precision "{precision}". */
#ifndef TILEWISE_{name}_H
#define TILEWISE_{name}_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

{definitions}/*
{comment}
 */
{declaration};

#ifdef __cplusplus
}}
#endif

#endif
"""
_OVERLAP = (
    "An output may be the very array of an input that has count elements of the same size. "
    "Arrays must not overlap in any other way."
)
_CLAMPING = (
    "A negative index counts from the end. One that is out of range is clamped to the first or "
    "the last element."
)


def _pointer(parameter: Parameter) -> str:
    name, dtype, is_output, *_ = parameter
    return f"{'' if is_output else 'const '}{_C_TYPES.get(dtype, f'{dtype}_t')} *{name}, "


def declaration(name: str, interface: CInterface) -> str:
    pointers = map(_pointer, interface.parameters)
    last = ", void *workspace" if interface.function.workspace_bytes else ""
    return f"void {name}({''.join(pointers)}size_t count{last})"


def c_header(name: str, interface: CInterface, machine: Machine, precision: str) -> str:
    lines = [f"{parameter.name}: {_describe(parameter)}" for parameter in interface.parameters]
    if interface.shape is not None:
        what = "results" if interface.may_overlap else "a first output"
        lines.append(
            f"count: {math.prod(interface.shape)} for {what} of the shape "
            f"{_spell(interface.shape)}, row-major, or a multiple of it for a batch"
        )
    macro, workspace_bytes = f"{name.upper()}_WORKSPACE_BYTES", interface.function.workspace_bytes
    if workspace_bytes:
        lines.append(f"workspace: {macro} bytes for this call alone, aligned to 8")
    rules = [
        _OVERLAP if interface.may_overlap else "An output must not overlap any other array.",
        *[_CLAMPING] * interface.clamps_indices,
        "The function keeps no state and allocates nothing.",
    ]
    lines += ["", *textwrap.wrap(" ".join(rules), 90)]
    return _HEADER.format(
        name=name,
        machine=f"{machine.triple}, {machine.cpu} or later",
        precision=precision,
        definitions=f"#define {macro} {workspace_bytes}\n\n" if workspace_bytes else "",
        comment="\n".join(f" * {line}".rstrip() for line in lines),
        declaration=declaration(name, interface),
    )


def _describe(parameter: Parameter) -> str:
    if not parameter.is_used:
        return "never read, so it may be NULL"
    dtype = f"{parameter.dtype} bits" if parameter.dtype in HALVES else parameter.dtype.name
    if parameter.shape is None:
        return f"{'output' if parameter.is_output else 'input'}, {dtype}, count elements"
    size = f"of the shape {_spell(parameter.shape)}, row-major"
    size = "one element" if math.prod(parameter.shape) == 1 else size
    each = ", for each item of a batch" if parameter.is_batched else ""
    return f"{'output' if parameter.is_output else 'input'}, {dtype}, {size}{each}"


def _spell(shape: Shape) -> str:
    return str(list(shape))
