"""Running a program on a target."""

import platform
from collections.abc import Mapping, Sequence
from typing import Any

from tilewise._errors import UnsupportedError
from tilewise.onnx.plan import plan_program
from tilewise.onnx.program import Program
from tilewise.onnx.tensors import Array
from tilewise.runtime.cuda.transfer import run_on_gpu
from tilewise.targets.target import Target
from tilewise.tiling.simulator import NOTICE


def execute(
    program: Program,
    feeds: Mapping[str, Array],
    target: Target,
    notes: list[str] | None = None,
) -> dict[str, Array]:
    """The outputs by name, as NumPy arrays. What a user should know of them is added to `notes`."""
    if target.tiles is not None and target.tiles.codes is None:
        arguments = program.bind(feeds)
        plan = plan_program(program, target, arguments)
        if notes is not None:
            notes += [NOTICE, *plan.warnings]
        return program.name_results(plan.run(*arguments))
    return program.name_results(_execute(program, program.bind(feeds), target))


def _execute(program: Program, arguments: list[Array], target: Target) -> Sequence[Any]:
    if target.name == "aarch64" and platform.machine() not in ("aarch64", "arm64"):
        raise UnsupportedError(
            "This machine can't run aarch64 code. --target cpu gives the same bits, and "
            "tilewise export --target aarch64 writes an object file."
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
