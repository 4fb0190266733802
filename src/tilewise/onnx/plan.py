"""Planning a program's tiles."""

from collections.abc import Sequence
from typing import Any

from tilewise.onnx.program import Program
from tilewise.onnx.tensors import Array
from tilewise.runtime.plan import Plan
from tilewise.runtime.planning import plan_kernel
from tilewise.targets.target import Target


def plan_program(
    program: Program, target: Target, arguments: Sequence[Array] | None = None, **options: Any
) -> Plan:
    """For these arguments, or else for the model's declared shapes."""
    return plan_kernel(
        program.kernel,
        program.placeholders() if arguments is None else arguments,
        target,
        input_names=[spec.name for spec in program.arguments],
        output_names=program.output_names,
        **options,
    )
