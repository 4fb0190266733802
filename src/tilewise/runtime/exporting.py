"""A call's code as text, and the files that let it run where Tilewise is not installed."""

import dataclasses
import inspect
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
from tilewise.ir.dtypes import Array
from tilewise.ir.loops import Space
from tilewise.passes.trust import trusting
from tilewise.runtime.arguments import frameworks
from tilewise.runtime.plan import Request
from tilewise.schedule.pipeline import CPU, GPU, Operands, schedule


class Exported(NamedTuple):
    files: tuple[Path, ...]
    # Of the C function. None for PyPTO.
    declaration: str | None = None
    warnings: Sequence[str] = ()


def source_text(request: Request, stem: str) -> str:
    target = request.target
    if target.kind == "npu":
        source, messages = pypto_source(
            request.workload(), target, function_name(stem), request.arguments
        )
        for message in messages:
            warnings.warn(message, stacklevel=3)  # at the caller of Kernel.source
        return source

    placed = list(map(frameworks.place, request.arguments))
    operands = Operands([one.layout for one in placed], [one.address for one in placed])
    whole = request.traced_function
    unchecked = dataclasses.replace(whole, graph=trusting(whole.graph))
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
    request: Request, directory: AnyPath, name: str, constants: Mapping[str, Array] | None = None
) -> Exported:
    """Nothing is written unless all of it can be made.

    `name` is a safe identifier. `constants` are the arguments whose contents go into an object.
    """
    folder, target, traced_function = Path(directory), request.target, request.traced_function
    if folder.exists() and not folder.is_dir():
        raise BadValueError(f"The output {folder} is a file. Name a folder.")
    contents: dict[Path, bytes | str]
    if target.kind == "cpu":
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
    elif target.kind == "gpu":
        raise UnsupportedError(
            f"There is nothing to export for {target.name}: kernels run on it straight from "
            'Python. kernel.source(..., target="cuda") gives the PTX.'
        )
    else:
        source, messages = pypto_source(request.workload(), target, name, request.arguments)
        contents = {folder / f"{name}.py": source}
        exported = Exported(tuple(contents), warnings=messages)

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
    return is_code and not file.read_bytes().startswith(FIRST_WORDS.encode())


def _files_of_this_program() -> list[str]:
    # A lazy module would import things if it were asked for an attribute.
    imported = (inspect.getattr_static(it, "__file__", None) for it in list(sys.modules.values()))
    running = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
    return [name for name in (*imported, *running) if isinstance(name, str)]
