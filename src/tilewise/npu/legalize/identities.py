"""Measure an exact rewrite under quantization, where each of its tensors is rounded."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from tilewise.npu.check.constants import constant_value
from tilewise.npu.check.placement import judge_node
from tilewise.npu.fitting.curve import scattered
from tilewise.npu.fitting.task import Task, default_tolerance, quantized_span
from tilewise.npu.fitting.trial import ROOMY_ERROR, within
from tilewise.npu.legalize.exact import ExactRewrite
from tilewise.npu.legalize.functions import (
    chain_function,
    has_reference,
    holds_floats,
    node_function,
    operands,
    uniform_constant,
    widened,
)
from tilewise.npu.legalize.report import Plot, Rewrite
from tilewise.npu.legalize.setting import Setting, element_bytes
from tilewise.onnx.tensors import Array
from tilewise.quantization.schemes import Grid, activation_grid
from tilewise.targets.target import Scheme

_POINTS = 4096
_PLOTTED = slice(None, None, 4)
# An exact rewrite holds beyond the calibrated range and at any precision, so it stands until its
# quantized error is this many times the tolerance.
_WORTH_OF_EXACTNESS = 4
# The identities for these divide or subtract rounded terms, so they must leave room instead.
_CANCELLING = frozenset(("Tan", "Sinh", "Cosh"))
# Beside a jump, any rounding gives an error of the jump's size, which says nothing of the rewrite.
_JUMPING = frozenset(("Floor", "Ceil", "Cast"))
_OVER_TOLERANCE = (
    "It is exact in float, but rounding its tensors takes it over the tolerance. "
    "If that matters, give them more bits."
)


def measure_exact(proposal: ExactRewrite, setting: Setting) -> Rewrite:
    """The report on a proposal that has not been applied yet."""
    scheme = setting.scheme(proposal.nodes[-1])
    rewrite = Rewrite(
        nodes=[str(node.name) for node in proposal.nodes],
        ops=[node.op_type for node in proposal.nodes],
        strategy=f"exact, {proposal.strategy}",
        exact=True,
        quantize=scheme.activations,
        tolerance=setting.tolerance(scheme),
        added_nodes=len(proposal.added),
    )
    if not holds_floats(proposal.output):
        return replace(rewrite, error=0.0, error_floor=0.0)
    points = _points(proposal, setting)
    seen = setting.observed.get(proposal.output)
    if points is None or seen is None or not all(map(has_reference, proposal.added)):
        return replace(rewrite, notes=["Calibration gave it no range, so its error is unknown."])

    grids = {
        value: _grid(scheme, values)
        for value, values in points.items()
        if holds_floats(value) and np.isfinite(values).all()  # An infinite bound bounds nothing.
    }
    rounded = {**points, **{v: widened(grid.snap(points[v])) for v, grid in grids.items()}}
    true = _evaluate(proposal.nodes, points)[proposal.output]
    in_float = _evaluate(proposal.added, points)
    # Inputs are drawn independently, so many draws give a result that the real ones never do.
    kept = np.isfinite(true) & (true >= seen.low) & (true <= seen.high)
    if not kept.any():
        kept = np.isfinite(true)
    output_grid = activation_grid(scheme, *seen.range)
    native = output_grid.snap(_evaluate(proposal.nodes, rounded)[proposal.output])
    span, size = quantized_span(scheme, *seen.range), seen.size
    rewrite = replace(rewrite, float_error=_float_error(proposal, points, kept) / span)
    if not np.isfinite(native[kept]).all():
        note = f"Even a native op's values overflow in {scheme.activations}, so no error is given."
        return replace(rewrite, notes=[note])
    inner = {
        value: _grid(scheme, np.broadcast_to(in_float[value], kept.shape)[kept])
        for node in proposal.added[:-1]
        if holds_floats(value := node.outputs[0])
    }
    # A node that the target lacks is here only as part of a pattern that it runs as one op.
    fused = any(judge_node(node, setting.deployment).is_problem for node in proposal.added)
    on_chip = _evaluate(proposal.added, rounded, {} if fused else inner)[proposal.new_output]
    on_chip = output_grid.snap(on_chip)

    rewrite = replace(
        rewrite,
        error=float(np.abs(on_chip - native)[kept].max(initial=0) / span),
        error_floor=float(np.abs(native - true)[kept].max(initial=0) / span),
        output_span=span,
        macs=size * sum(node.op_type == "Mul" for node in proposal.added),
        memory_bytes=size * element_bytes(scheme) * len(proposal.added),
        native_memory_bytes=size * element_bytes(scheme) * len(proposal.nodes),
    )
    curves = [true, in_float[proposal.new_output], native, on_chip]
    source, *others = [value for value, values in points.items() if values.ndim]
    if others or source not in setting.observed:
        order = np.argsort(true[kept])[_PLOTTED]
        plot = _plot(curve[kept][order] for curve in (true, *curves))
        rewrite = replace(rewrite, plot=replace(plot, x_label="true result, for random inputs"))
    else:
        ranges = setting.observed[source].range, seen.range
        task = Task(chain_function(proposal.nodes, source), *ranges, scheme, rewrite.tolerance)
        plot = _plot(np.where(kept, curve, np.nan)[_PLOTTED] for curve in (points[source], *curves))
        widening = setting.widening(task, source, proposal.output)
        rewrite = replace(rewrite, input_range=ranges[0], needs_16_bits=widening, plot=plot)
    if not within(rewrite.error or 0.0, rewrite.tolerance):
        rewrite = replace(rewrite, notes=[_OVER_TOLERANCE])
    return rewrite


def holds_in_float(rewrite: Rewrite, proposal: ExactRewrite, scheme: Scheme) -> bool:
    """Whether the identity survives the model's own float type. (x - c) + c fails for a huge x."""
    jumps = any(node.op_type in _JUMPING for node in proposal.added)
    return jumps or within(rewrite.float_error, max(rewrite.tolerance, default_tolerance(scheme)))


def survives_quantization(rewrite: Rewrite, proposal: ExactRewrite, scheme: Scheme) -> bool:
    """Whether the exact rewrite is good enough to keep, without trying an approximation."""
    if rewrite.error is None or rewrite.input_range is None:
        return True
    if any(node.op_type in _JUMPING for node in proposal.added):
        return True
    if _CANCELLING.intersection(rewrite.ops):
        return rewrite.error <= ROOMY_ERROR * rewrite.tolerance
    return rewrite.error <= max(rewrite.tolerance, _WORTH_OF_EXACTNESS * default_tolerance(scheme))


def _float_error(proposal: ExactRewrite, points: Mapping[ir.Value, Array], kept: Array) -> float:
    """The largest error at the kept points, with each new tensor held in its own dtype."""
    values = {value: _stored(value, array) for value, array in points.items()}
    true = _evaluate(proposal.nodes, values)[proposal.output]
    for node in proposal.added:
        values[node.outputs[0]] = _stored(node.outputs[0], node_function(node)(values))
    with np.errstate(invalid="ignore"):
        errors = np.abs(values[proposal.new_output] - true)[kept & np.isfinite(true)]
    return float(np.where(np.isnan(errors), np.inf, errors).max(initial=0))


def _stored(value: ir.Value, array: Array) -> Array:
    assert value.dtype is not None
    with np.errstate(over="ignore"):
        return widened(array.astype(value.dtype.numpy()))


def _points(proposal: ExactRewrite, setting: Setting) -> dict[ir.Value, Array] | None:
    """Values for whatever the old and the new nodes read. The first varying one is in order."""
    nodes = (*proposal.nodes, *proposal.added)
    read = [value for node in nodes for value in operands(node) if value.producer() not in nodes]
    random = np.random.default_rng(0)
    points: dict[ir.Value, Array] = {}
    arrays: dict[ir.Value, Array] = {}
    for value in dict.fromkeys(read):
        if (number := uniform_constant(value)) is not None:
            points[value] = number
        elif (array := constant_value(value)) is not None:
            arrays[value] = array
        elif value in setting.observed:
            spread = scattered(*setting.observed[value].range, _POINTS - 2)
            is_first = not any(earlier.ndim for earlier in points.values())
            points[value] = spread if is_first else random.permutation(spread)
        else:
            return None
    # A new constant is derived from an old one, so both are drawn at the same places.
    for value, array in zip(arrays, np.broadcast_arrays(*arrays.values()), strict=True):
        if not array.size:
            return None
        points[value] = widened(
            array.flat[np.random.default_rng(1).integers(0, array.size, _POINTS)]
        )
    return points if any(values.ndim for values in points.values()) else None


def _plot(curves: Iterable[Array]) -> Plot:
    x, function, rewrite, native_on_chip, rewrite_on_chip = curves
    return Plot(x, function, rewrite, native_on_chip, rewrite_on_chip)


def _grid(scheme: Scheme, values: Array) -> Grid:
    finite = values[np.isfinite(values)]
    return activation_grid(scheme, float(finite.min(initial=0)), float(finite.max(initial=0)))


def _evaluate(
    nodes: Sequence[ir.Node],
    given: Mapping[ir.Value, Array],
    grids: Mapping[ir.Value, Grid] | None = None,
) -> dict[ir.Value, Array]:
    values = dict(given)
    for node in nodes:
        result, grid = node_function(node)(values), (grids or {}).get(node.outputs[0])
        values[node.outputs[0]] = result if grid is None else widened(grid.snap(result))
    return values
