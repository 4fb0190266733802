"""Exporting a program: its constants go into the object, and its inputs become parameters."""

import numpy as np

from tilewise._files import AnyPath
from tilewise.export.files import Exported, export_files
from tilewise.export.naming import Naming
from tilewise.onnx.program import Program
from tilewise.onnx.tensors import Array, TensorSpec
from tilewise.targets.target import Target


def export_program(program: Program, target: Target, directory: AnyPath, name: str) -> Exported:
    if target.kind == "cpu":
        names = [spec.name for spec in program.inputs]
        names += [*program.constants, *(view.source.name for view in program.views)]
        naming = Naming(names, program.output_names, program.constants)
        needs_sizes = not _has_one_shape(program)
    else:
        naming = Naming([spec.name for spec in program.arguments], program.output_names)
        needs_sizes = target.tiles is not None
    arguments = program.placeholders() if needs_sizes else _arguments_of_any_size(program)
    exported = export_files(program.kernel, arguments, target, directory, name, naming)
    if target.kind == "cpu" or not program.constants:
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
        shape = [size if isinstance(size, int) else 2 for size in declared]
        return np.broadcast_to(np.zeros((), spec.dtype), shape)

    return program.bind({spec.name: example(spec) for spec in program.inputs})
