"""From a kernel and its arguments to a tile plan, or to PyPTO source."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tilewise._errors import BadValueError, UnsupportedError
from tilewise.export.pypto.writer import Writer
from tilewise.ir.dtypes import Array, DType, Shape
from tilewise.ir.node import Node
from tilewise.ops.traced import Traced
from tilewise.runtime.arguments import as_host_argument, is_python_scalar
from tilewise.runtime.host_kernel import HostKernel
from tilewise.runtime.plan import Plan
from tilewise.runtime.signature import Signature
from tilewise.targets.target import Target
from tilewise.tiling.planner import Chip, Job, Tensor, plan_passes
from tilewise.tiling.space import format_shape


class PyptoSource(NamedTuple):
    source: str
    warnings: tuple[str, ...]
    tile_shape: Shape


def plan_kernel(
    kernel: HostKernel,
    arguments: Sequence[Any],
    target: Target,
    *,
    input_names: Sequence[str],
    output_names: Sequence[str],
    tile: Any = None,
    memory: Any = None,
    memory_level: Any = None,
) -> Plan:
    """Only the arguments' dtypes and shapes are read."""
    chip = Chip.of(target, memory)
    signature, job = _job(kernel, arguments, input_names, output_names)
    return Plan(signature, job, chip, plan_passes(job, chip, tile, memory_level))


def pypto_source(
    kernel: HostKernel,
    arguments: Sequence[Any],
    target: Target,
    *,
    name: str,
    input_names: Sequence[str],
    output_names: Sequence[str],
    tile: Any = None,
) -> PyptoSource:
    """The values of Python scalars are written into the source."""
    if target.tiles is None or not target.tiles.pypto:
        raise UnsupportedError(
            f"PyPTO does not compile for {target.name}, so there is no source to write. Use "
            "ascend-a2, ascend-a3 or ascend-a5; for a chip that takes ONNX, see tilewise legalize."
        )
    chip = Chip.of(replace(target, tiles=target.tiles.for_pypto()))
    signature, job = _job(kernel, arguments, input_names, output_names)
    for tensor in job.outputs:
        if not math.prod(tensor.shape):
            raise BadValueError(f"{tensor.name!r} is empty, and PyPTO takes no empty tensor.")
    warnings: list[str] = []
    passes = plan_passes(job, chip, tile)
    if any(len(planned.grid.shape) > chip.rules.max_rank for planned in passes):
        job = _without_broadcasting(job, chip)
        passes = plan_passes(job, chip, tile)
        shape = format_shape(job.outputs[0].shape)
        warnings.append(f"PyPTO can't broadcast over so many axes: expand every input to {shape}.")

    scalars = [
        np.array(value if tensor.is_scalar else 0, operand.dtype)
        for value, tensor, operand in zip(arguments, job.inputs, signature.operands, strict=True)
    ]
    writer = Writer(job, name, scalars)
    source = writer.source(passes, target.name)
    warnings += [*Plan(signature, job, chip, passes).warnings, *writer.warnings]
    return PyptoSource(source, tuple(warnings), passes[0].grid.tile)


def _without_broadcasting(job: Job, chip: Chip) -> Job:
    shapes = {tensor.shape for tensor in job.outputs}
    if len(shapes) > 1:
        raise UnsupportedError(
            f"PyPTO takes {chip.rules.max_rank} axes, and these results of different shapes can't "
            "be reshaped to so few together. Export them as separate kernels."
        )
    [shape] = shapes
    inputs = [it if it.is_scalar else it._replace(shape=shape) for it in job.inputs]
    return replace(job, inputs=inputs)


def plannable(value: Any) -> Any:
    """A Python scalar, or something with a shape and a dtype. No array is read or copied."""
    return value if hasattr(value, "shape") and hasattr(value, "dtype") else as_host_argument(value)


def _job(
    kernel: HostKernel,
    arguments: Sequence[Any],
    input_names: Sequence[str],
    output_names: Sequence[str],
) -> tuple[Signature, Job]:
    signature = kernel._signature_for(arguments)
    signature.check_scalars(arguments)
    inputs = [
        Tensor(name, (), is_scalar=True) if is_python_scalar(it) else Tensor(name, _shape(it, name))
        for name, it in zip(input_names, arguments, strict=True)
    ]
    shapes = signature.output_shapes([tensor.shape for tensor in inputs])
    outputs = [Tensor(name, shape) for name, shape in zip(output_names, shapes, strict=True)]
    return signature, Job(signature.graph, signature.precision, inputs, outputs, _evaluate)


def _shape(array: Any, name: str) -> Shape:
    if any(size != size for size in array.shape):
        raise BadValueError(f"{name!r} has sizes that aren't known yet. A plan needs them all.")
    return tuple(map(int, array.shape))


def _evaluate(node: Node, operands: Sequence[Array]) -> Array:
    # Flat and contiguous, so that each op is compiled once, whatever the tiles' shapes.
    arrays = np.broadcast_arrays(*operands)
    kernel = _node_kernel(node.op, node.dtype, node.attribute)
    result: Array = kernel(*(np.ascontiguousarray(array).reshape(-1) for array in arrays))
    return result.reshape(arrays[0].shape)


@lru_cache(maxsize=512)
def _node_kernel(op: str, dtype: DType, attribute: Hashable) -> HostKernel:
    return HostKernel(lambda *args: Traced(Node(op, dtype, tuple(a.node for a in args), attribute)))
