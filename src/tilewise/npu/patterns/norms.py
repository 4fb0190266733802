"""Find norms, as ops or written out in any spelling."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from tilewise.frontends.onnx.nodes import attributes_of
from tilewise.npu.graph.constants import (
    constant_value,
    is_standard,
    uniform_constant,
)
from tilewise.npu.graph.reductions import reduced_size
from tilewise.npu.graph.reference import chain_function, has_reference
from tilewise.npu.graph.values import holds_floats, is_closed, operands, sizes_of
from tilewise.npu.patterns.matcher import Pattern, match
from tilewise.npu.patterns.spellings import centred, squares
from tilewise.npu.quantize.calibration import Observed

# An epsilon of zero would make NaN of a row of zeros, where the ops give zeros.
LEAST_EPSILON = 1e-24
# From a row's statistic to its gain, no spelling takes more nodes than this.
_LONGEST_GAIN = 8
# Nearer than a 16-bit step. It lets in a guard against zero such as `std + 1e-6`.
_SAME_GAIN = 1e-4
# Under an 8-bit step, for a larger guard. A rewrite of that norm is then an approximation.
_NEAR_GAIN = 4e-3
# The longer spellings come first.
_SPREADS: list[Pattern] = [
    tree
    for value in (("Abs", "x"), "x")
    for tree in (
        *((op, square) for op in ("ReduceMean", "ReduceSum") for square in squares(value)),
        *((op, value) for op in ("ReduceSumSquare", "ReduceL2")),
    )
]
# mean(x²) - mean(x)², as Flax and Keras have it.
_VARIANCES: list[Pattern] = [
    ("Sub", ("ReduceMean", square), squared_mean)
    for value in (("Abs", "x"), "x")
    for square in squares(value)
    for squared_mean in squares(("ReduceMean", "x"))
]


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
    is_exact: bool = True

    @property
    def is_layer_norm(self) -> bool:
        """Whether it is centred, and along the last axis alone, whose size is known."""
        sizes = sizes_of(self.x)
        is_by_row = self.axes == (len(sizes) - 1,) and bool(sizes[-1])
        return self.centred and is_by_row and not self.by_channel


@dataclass(frozen=True)
class _Spread:
    """Nodes that give (size * mean(d²)) ** power, where d is `of`, less its mean if `centres`."""

    nodes: tuple[ir.Node, ...]
    of: ir.Value
    axes: tuple[int, ...]
    size: int
    power: float
    centres: bool = False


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
    for d, factor, scale, scaling in _factors(last):
        steps, spread = _back_to_a_spread(factor)
        if spread is None or (terms := _gain_and_epsilon(last, steps, spread, seen)) is None:
            continue
        shapes = [it.producer() for node in steps for it in operands(node)[1:]]
        shaping = [node for node in shapes if node and is_standard(node, "Shape")]
        shaping = [node for node in shaping if is_closed([node, *steps])]
        nodes = (*spread.nodes, *shaping, *steps, *scaling, last)
        gain, epsilon, is_exact = terms
        norm = Norm(nodes, d, spread.axes, False, epsilon, gain, scale, is_exact=is_exact)
        # Some exporters subtract the mean twice: once for the variance, and once for the result.
        x, centring = _centring(d, spread.axes)
        other, again = (spread.of, []) if spread.centres else _centring(spread.of, spread.axes)
        whole = tuple(dict.fromkeys([*centring, *again, *nodes]))
        if centring and (again or spread.centres) and x is other and is_closed(whole):
            return replace(norm, nodes=whole, x=x, centred=True)
        if d is spread.of and not spread.centres and is_closed(nodes):
            return norm
    return None


def _factors(last: ir.Node) -> Iterator[tuple[ir.Value, ir.Value, ir.Value | None, list[ir.Node]]]:
    """What may be the tensor and its gain; and the scale, with its node, if either has it first."""
    pair = operands(last)
    for d, factor in (pair, pair[::-1]) if last.op_type == "Mul" else (pair,):
        yield d, factor, None, []
        for scaled in (d, factor) if last.op_type == "Mul" else (d,):
            if (node := scaled.producer()) is None or not is_standard(node, "Mul"):
                continue
            for plain, scale in (operands(node), operands(node)[::-1]):
                tensor, gain = (plain, factor) if scaled is d else (d, plain)
                if constant_value(scale) is not None and tensor.shape == last.outputs[0].shape:
                    yield tensor, gain, scale, [node]


def _back_to_a_spread(value: ir.Value) -> tuple[list[ir.Node], _Spread | None]:
    """The nodes, in order, that make the value of one spread and of numbers."""
    steps: list[ir.Node] = []
    while (node := value.producer()) is not None and len(steps) <= _LONGEST_GAIN:
        if (spread := _spread(value)) is not None:
            return steps, spread
        read = operands(node)[:1] if is_standard(node, "Expand") else operands(node)
        if not (is_standard(node, "Expand") or has_reference(node)):
            break
        varying = {it for it in read if uniform_constant(it) is None}
        if len(varying) != 1:
            break
        steps.insert(0, node)
        (value,) = varying
    return [], None


def _spread(value: ir.Value) -> _Spread | None:
    found = next(match([*_SPREADS, *_VARIANCES], value), None)
    if found is None or (axes := found.axes) is None:
        return None
    x, op = found.values["x"], found.nodes[-1].op_type
    size = 1 if op in ("ReduceMean", "Sub") else reduced_size(x, axes)
    power = 0.5 if op == "ReduceL2" else 1.0
    return None if size is None else _Spread(found.nodes, x, axes, size, power, op == "Sub")


def _centring(value: ir.Value, axes: tuple[int, ...]) -> tuple[ir.Value, list[ir.Node]]:
    """What the value is with its mean taken off, and the nodes that do so."""
    found = next((each for each in match([centred("x")], value) if each.axes == axes), None)
    return (value, []) if found is None else (found.values["x"], list(found.nodes))


def _gain_and_epsilon(
    last: ir.Node, steps: list[ir.Node], spread: _Spread, seen: Mapping[ir.Value, Observed]
) -> tuple[float, float, bool] | None:
    """If the steps come to gain / sqrt(v + epsilon), for a mean square v about the calibrated.

    The third result is false if they only come near it.
    """
    while steps and steps[-1].op_type == "Expand":
        steps = steps[:-1]
    if any(node.op_type == "Expand" for node in steps):
        return None
    statistic, size, power = spread.nodes[-1].outputs[0], spread.size, spread.power
    function = chain_function(steps, statistic) if steps else np.asarray
    highest = seen[statistic].high if statistic in seen else 0.0
    top = highest ** (1 / power) / size if highest > 0 else 1.0
    v = top * np.append(0, np.geomspace(1e-3, 4, 24))
    with np.errstate(all="ignore"):
        line = function((v * size) ** power) ** (2.0 if last.op_type == "Div" else -2.0)
        slope = (line[-1] - line[0]) / v[-1]
        is_same, is_near = (
            bool(np.allclose(line, line[0] + slope * v, rtol=2 * it, atol=0))
            for it in (_SAME_GAIN, _NEAR_GAIN)
        )
    if not (is_near and 0 < slope < np.inf and function(v[-1:] ** power)[0] > 0):
        return None
    gain = float(slope**-0.5)
    return 1.0 if abs(gain - 1) < _SAME_GAIN else gain, float(line[0] / slope), is_same
