"""`export`: the files that let a kernel run where Tilewise is not installed."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from tilewise._errors import BadValueError, UnsupportedError
from tilewise._files import AnyPath, check_output, write_file
from tilewise.backends.cpu.c_function import c_module
from tilewise.backends.llvm.codegen import object_code
from tilewise.backends.llvm.machine import CORTEX_A53, X86_64_V3, Machine, host
from tilewise.export.c_header import c_header, declaration
from tilewise.export.c_interface import c_interface
from tilewise.export.naming import Naming, kernel_name, python_naming
from tilewise.runtime.host_kernel import HostKernel
from tilewise.runtime.planning import PyptoSource, plannable, pypto_source
from tilewise.targets.target import Target


class Exported(NamedTuple):
    files: tuple[Path, ...]
    # Of the C function. None for PyPTO.
    declaration: str | None = None
    warnings: Sequence[str] = ()


def export_kernel(
    kernel: HostKernel,
    arguments: Sequence[Any],
    target: Target,
    directory: AnyPath,
    name: str | None,
) -> tuple[Path, ...]:
    values = list(map(plannable, arguments))
    naming = python_naming(kernel, values)
    exported = export_files(kernel, values, target, directory, kernel_name(kernel, name), naming)
    for warning in exported.warnings:
        warnings.warn(warning, stacklevel=3)
    return exported.files


def export_files(
    kernel: HostKernel,
    arguments: Sequence[Any],
    target: Target,
    directory: AnyPath,
    name: str,
    naming: Naming,
) -> Exported:
    """`name` is a safe identifier. Nothing is written unless all of it can be made."""
    folder = Path(directory)
    if folder.exists() and not folder.is_dir():
        raise BadValueError(f"The output {folder} is a file. Name a folder.")
    contents: dict[Path, bytes | str]
    if target.kind == "cpu":
        signature, machine = kernel._signature_for(arguments), _baseline(target)
        signature.check_scalars(arguments)
        shapes = [tuple(getattr(argument, "shape", ())) for argument in arguments]
        interface = c_interface(signature, shapes, naming)
        module = c_module(name, interface.function, machine)
        contents = {
            folder / f"{name}.o": object_code(module.text(), machine),
            folder / f"{name}.h": c_header(name, interface, machine, signature.precision),
        }
        exported = Exported(tuple(contents), declaration(name, interface))
    elif target.kind == "gpu":
        raise UnsupportedError(
            f"There is nothing to export for {target.name}: kernels run on it straight from "
            'Python. kernel.source(..., target="cuda") gives the PTX.'
        )
    else:
        written = pypto_file(kernel, arguments, target, name, naming)
        contents = {folder / f"{name}.py": written.source}
        exported = Exported(tuple(contents), warnings=written.warnings)

    for path in contents:
        check_output(path)
    for path, content in contents.items():
        write_file(path, content)
    return exported


def _baseline(target: Target) -> Machine:
    """`cpu` is this machine's architecture and system, but not its very processor."""
    if target.name == "aarch64":
        return CORTEX_A53
    if not (host().is_x86 or host().is_arm):
        raise UnsupportedError(f"Objects for {host().triple} are not supported. Use aarch64.")
    return replace(X86_64_V3 if host().is_x86 else CORTEX_A53, triple=host().triple)


def pypto_file(
    kernel: HostKernel, arguments: Sequence[Any], target: Target, name: str, naming: Naming
) -> PyptoSource:
    names = {"input_names": naming.arguments, "output_names": naming.outputs}
    return pypto_source(kernel, arguments, target, name=name, **names)
