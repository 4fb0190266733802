"""Running a program on a target."""

import platform
from collections.abc import Mapping, Sequence
from typing import Any

from tilewise._errors import UnsupportedError
from tilewise.onnx.program import Program
from tilewise.onnx.tensors import Array
from tilewise.runtime.cuda.transfer import run_on_gpu
from tilewise.targets.target import Target


def execute(program: Program, feeds: Mapping[str, Array], target: Target) -> dict[str, Array]:
    """The outputs by name, as NumPy arrays."""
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
