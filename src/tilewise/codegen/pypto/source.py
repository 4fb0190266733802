"""From a workload to the source of a PyPTO kernel: plan within what PyPTO takes, then write."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilewise._errors import BadValueError, UnsupportedError
from tilewise.codegen.pypto.joins import NotASliceError, refusal_of_rearranging
from tilewise.codegen.pypto.limits import pass_warnings, pypto_rules
from tilewise.codegen.pypto.writer import Writer
from tilewise.ir.shapes import format_extents
from tilewise.ops.along.registry import title_of
from tilewise.schedule.on_chip.listing import plain
from tilewise.schedule.on_chip.planner import Chip, plan_passes
from tilewise.schedule.on_chip.workload import Workload
from tilewise.targets.target import Target


def pypto_source(
    workload: Workload, target: Target, name: str, arguments: Sequence[Any]
) -> tuple[str, tuple[str, ...]]:
    """The source and its warnings. The values of Python scalars are written into it."""
    if target.tiles is None or not target.tiles.pypto:
        raise UnsupportedError(
            f"PyPTO does not compile for {target.name}, so there is no source to write. Use "
            "ascend-a2, ascend-a3 or ascend-a5; for a chip that takes ONNX, see tilewise legalize."
        )
    chip = Chip.of(replace(target, tiles=pypto_rules(target.tiles)))
    for tensor in workload.outputs:
        if not math.prod(tensor.shape):
            raise BadValueError(f"{tensor.name!r} is empty, and PyPTO takes no empty tensor.")
    warnings: list[str] = []
    passes = plan_passes(workload, chip)
    if any(len(planned.grid.shape) > chip.rules.max_rank for planned in passes):
        workload = _without_broadcasting(workload, chip)
        passes = plan_passes(workload, chip)
        shape = format_extents(workload.outputs[0].shape)
        warnings.append(f"PyPTO can't broadcast over so many axes: expand every input to {shape}.")

    scalars = [
        np.array(value if tensor.is_scalar else 0, node.dtype)
        for value, tensor, node in zip(
            arguments, workload.inputs, workload.graph.inputs, strict=True
        )
    ]
    memory_bytes = chip.memory_bytes
    while True:
        writer = Writer(workload, name, scalars)
        try:
            source = writer.source(passes, target.name)
        except NotASliceError:
            raise refusal_of_rearranging(workload) from None
        if writer.largest_call <= memory_bytes:
            break
        # The dialect computes some narrow values in wider types, which the plan has not counted.
        chip = replace(chip, memory_bytes=chip.memory_bytes // 2)
        passes = plan_passes(workload, chip)
    warnings += dict.fromkeys(
        plain(text) for planned in passes for text in planned.program.warnings
    )
    others = dict.fromkeys(
        text for planned in passes for text in pass_warnings(planned, memory_bytes)
    )
    return source, (*warnings, *writer.warnings, *others)


def _without_broadcasting(workload: Workload, chip: Chip) -> Workload:
    for node, _ in workload.parts():
        raise workload.refusal(
            node,
            f"PyPTO takes {chip.rules.max_rank} axes, and with {title_of(node)} this kernel can't "
            "be reshaped to so few. Merge the leading axes of its arguments.",
        )
    shapes = {tensor.shape for tensor in workload.outputs}
    if len(shapes) > 1:
        raise UnsupportedError(
            f"PyPTO takes {chip.rules.max_rank} axes, and these results of different shapes can't "
            "be reshaped to so few together. Export them as separate kernels."
        )
    [shape] = shapes
    inputs = [
        tensor if tensor.is_scalar else tensor._replace(shape=shape) for tensor in workload.inputs
    ]
    return replace(workload, inputs=inputs)
