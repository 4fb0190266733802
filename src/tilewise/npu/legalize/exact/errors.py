"""Measure a decomposition under quantization, where each of its tensors is rounded."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from tilewise.frontends.onnx.tensors import Array
from tilewise.npu.check.placement import judge_node
from tilewise.npu.fitting.approximation import ROOMY_ERROR, within
from tilewise.npu.fitting.curve import scattered
from tilewise.npu.fitting.task import Task, default_tolerance
from tilewise.npu.graph.constants import constant_value, uniform_constant
from tilewise.npu.graph.reference import as_operation, chain_function, has_reference
from tilewise.npu.graph.values import holds_floats, outside_values
from tilewise.npu.legalize.exact.decompose import Decomposition
from tilewise.npu.legalize.job import Legalization
from tilewise.npu.legalize.report import Plot, Rewrite, describe_error
from tilewise.npu.quantize.calibration import Calibration
from tilewise.npu.quantize.schemes import element_bytes, quantized_span
from tilewise.npu.quantize.simulation import Operation, Quantizer, evaluate, largest_error

_POINTS = 4096
_PLOTTED = slice(None, None, 4)
# A decomposition holds beyond the calibrated range and at any precision, so it stands until its
# quantized error is this many times the tolerance.
_WORTH_OF_DECOMPOSING = 4
# The decompositions of these divide or subtract rounded terms, so they must leave room instead.
_CANCELLING = frozenset(("Tan", "Sinh", "Cosh"))
# Beside a jump, any rounding gives an error of the jump's size, which says nothing of the rewrite.
_JUMPING = frozenset(("Floor", "Ceil", "Cast"))
_OVER_TOLERANCE = (
    "It is exact in float, but rounding its tensors takes it over the tolerance. "
    "If that matters, give them more bits."
)


def measure_decomposition(proposal: Decomposition, job: Legalization) -> Rewrite:
    """The report on a proposal that has not been applied yet."""
    scheme = job.scheme(proposal.nodes[-1], [node.op_type for node in proposal.added])
    rewrite = Rewrite(
        nodes=[str(node.name) for node in proposal.nodes],
        ops=[node.op_type for node in proposal.nodes],
        strategy=f"exact, {proposal.strategy}",
        exact=True,
        quantize=scheme.activations,
        tolerance=job.tolerance(scheme),
        added_nodes=len(proposal.added),
    )
    if not holds_floats(proposal.output):
        return replace(rewrite, error=0.0, error_floor=0.0)
    points = _points(proposal, job)
    seen = job.calibration.get(proposal.output)
    if points is None or seen is None or not all(map(has_reference, proposal.added)):
        return replace(rewrite, notes=["Calibration gave it no range, so its error is unknown."])

    # The old and the new nodes run side by side, as one graph.
    old, new = proposal.output, proposal.new_output
    operations = [as_operation(node) for node in (*proposal.nodes, *proposal.added)]
    in_float = evaluate(operations, points)
    true, span = in_float[old], quantized_span(scheme, *seen.range)
    # Inputs are drawn independently, so many draws give a result that the real ones never do.
    kept = np.isfinite(true) & (true >= seen.low) & (true <= seen.high)
    if not kept.any():
        kept = np.isfinite(true)
    rewrite = replace(rewrite, float_error=_float_error(proposal, operations, points, kept) / span)
    calibration = _calibrate(proposal, in_float, kept, job)
    on_chip = Quantizer(scheme, calibration, operations).run(points)
    if not np.isfinite(on_chip[old][kept]).all():
        note = f"Even a native op's values overflow in {scheme.activations}, so no error is given."
        return replace(rewrite, notes=[note])

    error = largest_error(on_chip[new], on_chip[old], span, kept)
    rewrite = replace(
        rewrite,
        error=error,
        error_floor=largest_error(on_chip[old], true, span, kept),
        output_span=span,
        macs=seen.size * sum(node.op_type == "Mul" for node in proposal.added),
        memory_bytes=seen.size * element_bytes(scheme) * len(proposal.added),
        native_memory_bytes=seen.size * element_bytes(scheme) * len(proposal.nodes),
        notes=[] if within(error, rewrite.tolerance) else [_OVER_TOLERANCE],
    )
    curves = [true, in_float[new], on_chip[old], on_chip[new]]
    source, *others = [value for value, values in points.items() if values.ndim]
    if others or source not in job.calibration:
        order = np.argsort(true[kept])[_PLOTTED]
        drawn = [curve[kept][order] for curve in (true, *curves)]
        return replace(rewrite, plot=Plot(*drawn, x_label="true result, for random inputs"))
    ranges = job.calibration[source].range, seen.range
    task = Task(chain_function(proposal.nodes, source), *ranges, scheme, rewrite.tolerance)
    drawn = [np.where(kept, curve, np.nan)[_PLOTTED] for curve in (points[source], *curves)]
    widening = job.widening(task, source, old)
    return replace(rewrite, input_range=ranges[0], needs_16_bits=widening, plot=Plot(*drawn))


def find_flaw(
    rewrite: Rewrite, proposal: Decomposition, job: Legalization, *, judges_rounding: bool
) -> str | None:
    """Why the measured decomposition should not be used, if there is a reason."""
    if has_jump(proposal.added):
        return None
    scheme = job.deployment.target.schemes[rewrite.quantize]
    # The model's own float type can ruin it: (x - c) + c fails for a huge x.
    error, when = rewrite.float_error, "even in float, on values of this size"
    if within(error, max(rewrite.tolerance, default_tolerance(scheme))):
        allowed = max(rewrite.tolerance, _WORTH_OF_DECOMPOSING * default_tolerance(scheme))
        if _CANCELLING.intersection(rewrite.ops):
            allowed = ROOMY_ERROR * rewrite.tolerance
        error, when = rewrite.error or 0.0, "once quantized"
        if not judges_rounding or rewrite.input_range is None or error <= allowed:
            return None
    size = describe_error(error, rewrite.quantize)
    return f"the exact rewrite ({proposal.strategy}) is off by {size} {when}"


def has_jump(nodes: Iterable[ir.Node]) -> bool:
    return any(node.op_type in _JUMPING for node in nodes)


def _calibrate(
    proposal: Decomposition, in_float: Mapping[ir.Value, Array], kept: Array, job: Legalization
) -> Calibration[ir.Value]:
    """The tensors that the chip rounds: what is read, both results, and the new inner ones."""
    seen = job.calibration[proposal.output]
    calibration = Calibration({proposal.output: seen, proposal.new_output: seen})
    for value in filter(holds_floats, outside_values((*proposal.nodes, *proposal.added))):
        if np.isfinite(in_float[value]).all():  # An infinite bound bounds nothing.
            calibration.observe(value, in_float[value])
    # A node that the target lacks is here only as part of a pattern that it runs as one op.
    deployment = job.deployment.at(proposal.nodes[-1].name)
    if not any(judge_node(node, deployment).is_problem for node in proposal.added):
        for value in filter(holds_floats, (node.outputs[0] for node in proposal.added[:-1])):
            calibration.observe(value, np.broadcast_to(in_float[value], kept.shape)[kept])
    return calibration


def _float_error(
    proposal: Decomposition,
    operations: list[Operation[ir.Value]],
    points: Mapping[ir.Value, Array],
    kept: Array,
) -> float:
    """The largest error at the kept points, with all but the old nodes' tensors in their dtypes."""

    def stored(value: ir.Value, array: Array) -> Array:
        assert value.dtype is not None
        return array if value.producer() in proposal.nodes else array.astype(value.dtype.numpy())

    values = evaluate(operations, points, stored)
    true = values[proposal.output]
    error = largest_error(values[proposal.new_output], true, 1.0, kept & np.isfinite(true))
    return np.inf if np.isnan(error) else error


def _points(proposal: Decomposition, job: Legalization) -> dict[ir.Value, Array] | None:
    """Values for whatever the old and the new nodes read. The first varying one is in order."""
    random = np.random.default_rng(0)
    points: dict[ir.Value, Array] = {}
    arrays: dict[ir.Value, Array] = {}
    for value in outside_values((*proposal.nodes, *proposal.added)):
        if (number := uniform_constant(value)) is not None:
            points[value] = number
        elif (array := constant_value(value)) is not None:
            arrays[value] = array
        elif value in job.calibration:
            spread = scattered(*job.calibration[value].range, _POINTS - 2)
            is_first = not any(earlier.ndim for earlier in points.values())
            points[value] = spread if is_first else random.permutation(spread)
        else:
            return None
    # A new constant is derived from an old one, so both are drawn at the same places.
    for value, array in zip(arrays, np.broadcast_arrays(*arrays.values()), strict=True):
        if not array.size:
            return None
        points[value] = array.flat[np.random.default_rng(1).integers(0, array.size, _POINTS)]
    return points if any(values.ndim for values in points.values()) else None
