"""A program on a target: run there, planned for it, or exported to it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilewise._errors import UnsupportedError
from tilewise._files import AnyPath
from tilewise.codegen.llvm.machine import host
from tilewise.frontends.onnx.program import Program
from tilewise.frontends.onnx.tensors import Array, TensorSpec
from tilewise.runtime.cuda.transfer import run_on_gpu
from tilewise.runtime.exporting import Exported, export_files
from tilewise.runtime.graph_kernel import traced_function_of
from tilewise.runtime.plan import Plan, Request, make_plan
from tilewise.schedule.on_chip.simulator import NOTICE
from tilewise.targets.target import Target


def _request(program: Program, arguments: Sequence[Array], target: Target) -> Request:
    names = [spec.name for spec in program.arguments]
    traced_function = traced_function_of(program.kernel, arguments)
    return Request(traced_function, arguments, target, names, program.output_names)


def plan_program(
    program: Program, target: Target, arguments: Sequence[Array] | None = None, **options: Any
) -> Plan:
    """A tile plan for these arguments, or else for the model's declared shapes."""
    arguments = program.placeholders() if arguments is None else arguments
    return make_plan(_request(program, arguments, target), **options)


def execute(
    program: Program,
    feeds: Mapping[str, Array],
    target: Target,
    notes: list[str] | None = None,
) -> dict[str, Array]:
    """The outputs by name, as NumPy arrays. What a user should know of them is added to `notes`."""
    program = program.with_axes_from(feeds)
    if target.tiles is not None and target.tiles.codes is None:
        arguments = program.bind(feeds)
        plan = plan_program(program, target, arguments)
        if notes is not None:
            notes += [NOTICE, *plan.warnings]
        return program.name_results(plan.run(*arguments))
    return program.name_results(_execute(program, program.bind(feeds), target))


def _execute(program: Program, arguments: list[Array], target: Target) -> Sequence[Any]:
    if target.processor and target.processor.architecture != host().architecture:
        raise UnsupportedError(
            f"This machine can't run {target.processor.architecture} code. --target cpu gives the "
            f"same bits, and tilewise export --target {target.argument} writes an object file."
        )
    if target.kind == "cpu":
        results: Sequence[Any] = program.kernel(*arguments)
        return results
    if target.kind == "gpu":
        return run_on_gpu(program.kernel, arguments)
    raise UnsupportedError(
        f"Only the vendor's toolchain runs models on {target.name}. To see its numbers, "
        "simulate its quantization: add --calibration DATA."
    )


def export_program(
    program: Program, target: Target, directory: AnyPath, name: str, language: str | None = None
) -> Exported:
    """Export the program. An object holds the constants, and takes the inputs as parameters."""
    is_object = target.kind == "cpu"
    needs_sizes = not _has_one_shape(program) if is_object else target.tiles is not None
    arguments = program.placeholders() if needs_sizes else _arguments_of_any_size(program)
    request = _request(program, arguments, target)
    if request.traced_function.axis_ops and not needs_sizes and is_object:
        request = _request(program, program.placeholders(), target)
    if is_object:
        names = [spec.name for spec in program.inputs]
        names += [*program.constants, *(view.source.name for view in program.views)]
        return export_files(
            request._replace(input_names=names), directory, name, program.constants, language
        )
    exported = export_files(request, directory, name, language=language)
    if not program.constants:
        return exported
    reminder = f"Pass the model's constants after its inputs: {', '.join(program.constants)}."
    return exported._replace(warnings=[*exported.warnings, reminder])


def _is_single(spec: TensorSpec) -> bool:
    return spec.shape is not None and all(size == 1 for size in spec.shape)


def _has_one_shape(program: Program) -> bool:
    """Whether nothing but single values is broadcast, so that any count will do."""
    constants_are_single = all(array.size == 1 for array in program.constants.values())
    shapes = {spec.shape for spec in program.inputs if not _is_single(spec)}
    return len(shapes) <= 1 and constants_are_single and not program.views


def _arguments_of_any_size(program: Program) -> list[Array]:
    def example(spec: TensorSpec) -> Array:
        declared = ("?",) if spec.shape is None else spec.shape
        shape = tuple(size if isinstance(size, int) else 2 for size in declared)
        return np.broadcast_to(np.zeros((), spec.dtype), replace(spec, shape=shape).static_shape())

    return program.bind({spec.name: example(spec) for spec in program.inputs})
