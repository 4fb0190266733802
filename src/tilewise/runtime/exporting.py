"""A call's code as text, and the files that let it run where Tilewise is not installed."""

import inspect
import math
import os
import sys
import traceback
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tilewise._errors import BadValueError, UnsupportedError
from tilewise._files import AnyPath, guarding_inputs, protect, reserve_outputs, write_files
from tilewise.codegen.c.function import c_module_text
from tilewise.codegen.c.header import c_header, declaration
from tilewise.codegen.c.interface import c_interface
from tilewise.codegen.c.names import function_name
from tilewise.codegen.cpu.driver import Driver
from tilewise.codegen.cpu.routines import add_routines
from tilewise.codegen.cuda.launches import plan_launches
from tilewise.codegen.cuda.ptx import ptx_source
from tilewise.codegen.llvm.builder import Module
from tilewise.codegen.llvm.codegen import assembly, object_code
from tilewise.codegen.llvm.machine import export_machine, source_machine
from tilewise.codegen.pypto.source import pypto_source
from tilewise.codegen.pypto.writer import FIRST_WORDS
from tilewise.codegen.triton import source as triton
from tilewise.codegen.triton.ascend import ascend_warnings
from tilewise.ir.dtypes import Array
from tilewise.ir.loops import Space
from tilewise.runtime.arguments import frameworks, is_python_scalar
from tilewise.runtime.plan import Request, make_plan
from tilewise.schedule.pipeline import CPU, GPU, Operands, schedule
from tilewise.targets.target import Target

_FIRST_WORDS = FIRST_WORDS.encode(), triton.FIRST_WORDS.encode()


class Exported(NamedTuple):
    files: tuple[Path, ...]
    # Of the C function. None for source code.
    declaration: str | None = None
    warnings: Sequence[str] = ()


def _language_of(target: Target, language: str | None) -> str | None:
    """Of the source that a target takes. None: Tilewise makes its machine code."""
    usual = "pypto" if target.kind == "npu" else "triton" if target.name == "triton" else None
    chosen = usual if language is None else str(language).strip().lower()
    if chosen not in (None, "pypto", "triton"):
        raise BadValueError(f"There is no language {language!r}. Use pypto or triton.")
    is_ascend = bool(target.tiles and target.tiles.pypto)
    if chosen != usual and not (chosen == "triton" and (target.kind == "gpu" or is_ascend)):
        raise UnsupportedError(
            f"{target.name} does not take {chosen}. Triton is for the targets triton and ascend-*, "
            "and PyPTO for ascend-*."
        )
    return chosen


def _source(request: Request, name: str, language: str) -> tuple[str, Sequence[str]]:
    """The text, and its warnings."""
    traced_function, arguments, target = request[:3]
    if language == "pypto":
        return pypto_source(request.workload(), target, name, arguments)
    traced_function.check_scalars(arguments)
    shapes = [None if is_python_scalar(one) else tuple(map(int, one.shape)) for one in arguments]
    names = request.input_names, request.output_names
    call = triton.Call(
        triton.function_name(name),
        *names,
        shapes,
        request.has_fixed_shapes,
        request.literals,
        request.refusal,
    )
    if target.tiles is None:
        return triton.triton_source(traced_function, call), ()
    tile = max(math.prod(make_plan(request).tile_shape), target.tiles.alignment)
    # Triton's tiles are powers of two.
    chip = triton.Chip(
        target.name, target.tiles.cores, 1 << tile.bit_length() - 1, target.tiles.max_elements
    )
    return triton.triton_source(traced_function, call, chip), ascend_warnings(
        traced_function, target
    )


def source_text(request: Request, stem: str, language: str | None = None) -> str:
    target = request.target
    if language := _language_of(target, language):
        source, messages = _source(request, function_name(stem), language)
        for message in messages:
            warnings.warn(message, stacklevel=3)  # at the caller of Kernel.source
        return source

    placed = list(map(frameworks.place, request.arguments))
    operands = Operands([one.layout for one in placed], [one.address for one in placed])
    unchecked = request.traced_function.unchecked
    program = schedule(unchecked, operands, GPU if target.kind == "gpu" else CPU)
    if target.kind == "gpu":
        return ptx_source([launch.variant for launch in plan_launches(program, operands.by_value)])

    module = Module(source_machine(target))
    new = [
        [result.address]
        for result in program.buffers[len(placed) :]
        if result.space is Space.RESULT
    ]
    add_routines(module, (call.code for call in Driver(program, [*program.parameters, *new]).calls))
    return assembly(module.text(), module.machine)


def export_files(
    request: Request,
    directory: AnyPath,
    name: str,
    constants: Mapping[str, Array] | None = None,
    language: str | None = None,
) -> Exported:
    """Nothing is written unless all of it can be made.

    `name` is a safe identifier. `constants` are the arguments whose contents go into an object.
    """
    folder, target, traced_function = Path(directory), request.target, request.traced_function
    if folder.exists() and not folder.is_dir():
        raise BadValueError(f"The output {folder} is a file. Name a folder.")
    contents: dict[Path, bytes | str]
    if language := _language_of(target, language):
        name = triton.function_name(name) if language == "triton" else name
        source, messages = _source(request, name, language)
        contents = {folder / f"{name}.py": source}
        exported = Exported(tuple(contents), warnings=messages)
    elif target.kind == "cpu":
        machine = export_machine(target)
        traced_function.check_scalars(request.arguments)
        shapes = [tuple(np.shape(argument)) for argument in request.arguments]
        names = request.input_names, request.output_names
        interface = c_interface(traced_function, shapes, *names, constants or {})
        text = c_module_text(name, interface.function, machine)
        contents = {
            folder / f"{name}.o": object_code(text, machine),
            folder / f"{name}.h": c_header(name, interface, machine, traced_function.precision),
        }
        exported = Exported(tuple(contents), declaration(name, interface))
    else:
        raise UnsupportedError(
            f"There is nothing to export for {target.name}: kernels run on it straight from "
            'Python. kernel.source(..., target="cuda") gives the PTX, and the target triton a file.'
        )

    with guarding_inputs():
        protect(*target.files)
        if any(map(_holds_other_code, contents)):
            protect(*_files_of_this_program())
        reserve_outputs(*contents)
        write_files(contents)
    return exported


def _holds_other_code(path: Path) -> bool:
    """The kernel `snake` is exported as snake.py, which may be the very file that defines it."""
    file = Path(os.path.realpath(path))
    is_code = path.suffix == ".py" and file.is_file()
    return is_code and not file.read_bytes().startswith(_FIRST_WORDS)


def _files_of_this_program() -> list[str]:
    # A lazy module would import things if it were asked for an attribute.
    imported = (inspect.getattr_static(it, "__file__", None) for it in list(sys.modules.values()))
    running = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
    return [name for name in (*imported, *running) if isinstance(name, str)]
