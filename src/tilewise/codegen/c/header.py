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

/*
{comment}
 */
{declaration};

#ifdef __cplusplus
}}
#endif

#endif
"""
_RULES = (
    "An output may be the very array of an input that has count elements of the same size. "
    "Arrays must not overlap in any other way. The function keeps no state and allocates nothing."
)


def declaration(name: str, interface: CInterface) -> str:
    pointers = (
        f"{'' if it.is_output else 'const '}{_C_TYPES.get(it.dtype, f'{it.dtype}_t')} *{it.name}, "
        for it in interface.parameters
    )
    return f"void {name}({''.join(pointers)}size_t count)"


def c_header(name: str, interface: CInterface, machine: Machine, precision: str) -> str:
    lines = [f"{parameter.name}: {_describe(parameter)}" for parameter in interface.parameters]
    if interface.shape is not None:
        lines.append(
            f"count: {math.prod(interface.shape)} for results of the shape "
            f"{_spell(interface.shape)}, row-major, or a multiple of it for a batch"
        )
    lines += ["", *textwrap.wrap(_RULES, 90)]
    return _HEADER.format(
        name=name,
        machine=f"{machine.triple}, {machine.cpu} or later",
        precision=precision,
        comment="\n".join(f" * {line}".rstrip() for line in lines),
        declaration=declaration(name, interface),
    )


def _describe(parameter: Parameter) -> str:
    if not parameter.is_used:
        return "never read, so it may be NULL"
    dtype = f"{parameter.dtype} bits" if parameter.dtype in HALVES else parameter.dtype.name
    if parameter.shape is None:
        return f"{'output' if parameter.is_output else 'input'}, {dtype}, count elements"
    if math.prod(parameter.shape) == 1:
        return f"input, {dtype}, one element"
    return f"input, {dtype}, of the shape {_spell(parameter.shape)}, row-major"


def _spell(shape: Shape) -> str:
    return str(list(shape))
