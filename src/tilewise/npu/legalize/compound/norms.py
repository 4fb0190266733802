"""Find norms, as ops or written out in any spelling."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from tilewise.npu.check.constants import constant_scalar, is_standard
from tilewise.npu.legalize.chains import (
    chain_function,
    has_reference,
    holds_floats,
    operands,
    uniform_constant,
)
from tilewise.npu.legalize.reductions import is_closed, reduced_axes, reduced_size
from tilewise.onnx.nodes import attributes_of
from tilewise.quantization.calibration import Observed

# From a row's statistic to its gain, no spelling takes more nodes than this.
_LONGEST_GAIN = 8
# Nearer than a 16-bit step. It lets in a guard against zero such as `std + 1e-6`.
_SAME_GAIN = 1e-4


@dataclass(frozen=True)
class Norm:
    """gain * d / sqrt(mean(d²) + epsilon) * scale + bias, where d is x, less its mean if `centred`.

    With `groups`, the axes are those of x as (batch, groups, the rest). `scale` and `bias` line up
    with the last axes, or if `by_channel` with the second.
    """

    nodes: tuple[ir.Node, ...]
    x: ir.Value
    axes: tuple[int, ...]
    centred: bool
    epsilon: float
    gain: float = 1.0
    scale: ir.Value | None = None
    bias: ir.Value | None = None
    by_channel: bool = False
    groups: int | None = None


def find_norms(nodes: Sequence[ir.Node], seen: Mapping[ir.Value, Observed]) -> Iterator[Norm]:
    for node in nodes:
        if is_standard(node, "Mul", "Div"):
            found = _written_out(node, seen)
        else:
            found = _from_op(node) if is_standard(node) and node.op_type.endswith("tion") else None
        if found is not None and holds_floats(found.x):
            yield found


def _from_op(node: ir.Node) -> Norm | None:
    x, scale, bias = (*node.inputs, None, None, None)[:3]
    if (
        x is None
        or not x.shape
        or any(it.uses() or it.is_graph_output() for it in node.outputs[1:])
    ):
        return None
    rank, settings = len(x.shape), attributes_of(node)
    axis = settings.get("axis", -1) % rank
    epsilon = settings.get("epsilon", 0.0)
    norm = Norm((node,), x, tuple(range(axis, rank)), True, epsilon, scale=scale, bias=bias)
    match node.op_type:
        case "LayerNormalization":
            return norm
        case "RMSNormalization":
            return replace(norm, centred=False)
        case "InstanceNormalization":
            return replace(norm, axes=tuple(range(2, rank)), by_channel=True)
        case "GroupNormalization":
            return replace(norm, axes=(2,), by_channel=True, groups=settings["num_groups"])
        case "MeanVarianceNormalization":
            return replace(norm, axes=tuple(sorted(it % rank for it in settings["axes"])))
        case "LpNormalization" if settings["p"] == 2 and (size := reduced_size(x, [axis])):
            return replace(norm, axes=(axis,), centred=False, gain=size**-0.5)
    return None


def _written_out(last: ir.Node, seen: Mapping[ir.Value, Observed]) -> Norm | None:
    """A tensor times, or over, any function of its own squares' mean that comes to a norm's."""
    pair = operands(last)
    for d, factor in (pair, pair[::-1]) if last.op_type == "Mul" else (pair,):
        steps, reduction = _back_to_a_reduction(factor)
        if reduction is None or (axes := reduced_axes(reduction)) is None:
            continue
        squared, squaring = operands(reduction)[0], []
        if reduction.op_type != "ReduceL2":
            if (square := squared.producer()) is None or not _is_square(square):
                continue
            squared, squaring = operands(square)[0], [square]
        statistic = seen.get(reduction.outputs[0])
        terms = _gain_and_epsilon(last, steps, reduction, axes, statistic)
        if terms is None:
            continue
        shapes = [it.producer() for node in steps for it in operands(node)[1:]]
        shaping = [node for node in shapes if node and is_standard(node, "Shape")]
        shaping = [node for node in shaping if is_closed([node, *steps])]
        nodes = (*squaring, reduction, *shaping, *steps, last)
        # Some exporters subtract the mean twice: once for the variance, and once for the result.
        (x, centring), (other, again) = _centring(d, axes), _centring(squared, axes)
        whole = tuple(dict.fromkeys([*centring, *again, *nodes]))
        if centring and again and x is other and is_closed(whole):
            return Norm(whole, x, axes, True, terms[1], terms[0])
        if d is squared and is_closed(nodes):
            return Norm(nodes, d, axes, False, terms[1], terms[0])
    return None


def _back_to_a_reduction(value: ir.Value) -> tuple[list[ir.Node], ir.Node | None]:
    """The nodes, in order, that make the value of one reduction's result and of numbers."""
    steps: list[ir.Node] = []
    while (node := value.producer()) is not None and len(steps) <= _LONGEST_GAIN:
        if is_standard(node, "ReduceMean", "ReduceSum", "ReduceL2"):
            return steps, node
        read = operands(node)[:1] if is_standard(node, "Expand") else operands(node)
        if not (is_standard(node, "Expand") or has_reference(node)):
            break
        varying = {it for it in read if uniform_constant(it) is None}
        if len(varying) != 1:
            break
        steps.insert(0, node)
        (value,) = varying
    return [], None


def _is_square(node: ir.Node) -> bool:
    if is_standard(node, "Pow"):
        return constant_scalar(node.inputs[1]) == 2
    return is_standard(node, "Mul") and node.inputs[0] is node.inputs[1]


def _centring(value: ir.Value, axes: tuple[int, ...]) -> tuple[ir.Value, list[ir.Node]]:
    """What the value is with its mean taken off, and the nodes that do so."""
    if (sub := value.producer()) is not None and is_standard(sub, "Sub"):
        x, mean = operands(sub)[0], operands(sub)[1].producer()
        if mean and is_standard(mean, "ReduceMean") and mean.inputs[0] is x:
            return x, [mean, sub] if reduced_axes(mean) == axes else []
    return value, []


def _gain_and_epsilon(
    last: ir.Node,
    steps: list[ir.Node],
    reduction: ir.Node,
    axes: tuple[int, ...],
    seen: Observed | None,
) -> tuple[float, float] | None:
    """If the steps come to gain / sqrt(v + epsilon), for a mean square v about the calibrated."""
    size = 1 if reduction.op_type == "ReduceMean" else reduced_size(operands(reduction)[0], axes)
    while steps and steps[-1].op_type == "Expand":
        steps = steps[:-1]
    if size is None or any(node.op_type == "Expand" for node in steps):
        return None
    power = 0.5 if reduction.op_type == "ReduceL2" else 1.0
    function = chain_function(steps, reduction.outputs[0]) if steps else np.asarray
    top = seen.high ** (1 / power) / size if seen and seen.high > 0 else 1.0
    v = top * np.append(0, np.geomspace(1e-3, 4, 24))
    with np.errstate(all="ignore"):
        line = function((v * size) ** power) ** (2.0 if last.op_type == "Div" else -2.0)
        slope = (line[-1] - line[0]) / v[-1]
        is_line = np.allclose(line, line[0] + slope * v, rtol=2 * _SAME_GAIN, atol=0)
    if not (is_line and 0 < slope < np.inf and function(v[-1:] ** power)[0] > 0):
        return None
    gain = float(slope**-0.5)
    return 1.0 if abs(gain - 1) < _SAME_GAIN else gain, float(line[0] / slope)
