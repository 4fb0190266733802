"""Clip a curve's input where the curve is flat, so that its codes are spent where they count.

A Clip or a Relu does the most good right after the layer that gives its input.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from tilewise.frontends.onnx.nodes import attributes_of
from tilewise.npu.check.arguments import at_rank
from tilewise.npu.graph.constants import is_standard
from tilewise.npu.graph.editing import replace_nodes
from tilewise.npu.graph.values import operands, sizes_of, sole_reader
from tilewise.npu.legalize.job import Legalization
from tilewise.npu.legalize.repairs.repair import Repair, WorkingCopy
from tilewise.npu.patterns.spellings import match_at
from tilewise.npu.quantize.calibration import Range
from tilewise.npu.quantize.grids import IntegerGrid
from tilewise.npu.quantize.quantizers import op_rules
from tilewise.npu.quantize.schemes import is_integer, tensor_grid
from tilewise.npu.simulation.layers import WEIGHTED_OPS
from tilewise.targets.target import Scheme

# Beyond these, each curve is within 1e-5 of its limit.
_FLAT_BEYOND: dict[str, Range] = {
    "Sigmoid": (-11.6, 11.6),
    "Tanh": (-6.2, 6.2),
    "Erf": (-3.2, 3.2),
    "Gelu": (-4.7, math.inf),
    "Swish": (-14.2, math.inf),
    "Mish": (-14.2, math.inf),
    "Softplus": (-11.6, math.inf),
    "Elu": (-11.6, math.inf),
    "Selu": (-12.1, math.inf),
    "HardSwish": (-3.0, math.inf),
}
_WRITTEN_OUT = ("Gelu", "Mish", "Softplus", "Swish")
# A Clip must save one bit.
_LEAST_SHRINKING = 2
# Some chips run no Clip on more.
_MOST_AXES = 4
_RESHAPES = ("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Identity")


def clip_inputs(job: Legalization) -> Iterator[Repair]:
    """A toolchain joins a Clip with the layer before it, whose result is then never rounded."""
    taken: set[ir.Node] = set()
    for last in reversed(list(job.model.graph.all_nodes())):
        if last in taken or (curve := _curve_at(last)) is None:
            continue
        name, nodes, x, (low, high) = curve
        taken.update(nodes)
        scheme, seen = job.scheme(last), job.calibration.get(x)
        is_own = set(x.consumers()) <= set(nodes) and not x.is_graph_output() and x.producer()
        if not (seen and is_own and is_integer(scheme)) or scheme.fuses_conv_clip is False:
            continue
        reader = sole_reader(x)
        clipped = float(np.clip(seen.low, low, high)), float(np.clip(seen.high, low, high))
        before = tensor_grid(scheme, seen.range, reader=reader.op_type if reader else "")
        after = tensor_grid(scheme, clipped)
        assert isinstance(before, IntegerGrid) and isinstance(after, IntegerGrid)
        if before.scale > _LEAST_SHRINKING * after.scale and job.deployment.runs(
            "Clip", at_rank(len(seen.shape))
        ):
            bounds = f"at {low:g}" + f" and {high:g}" * (high < math.inf)
            strategy = f"the input of {name} is clipped {bounds}, where that is flat"
            clip = partial(_clip, nodes, x, (low, high), scheme)
            yield Repair(nodes, strategy, name.startswith("Hard"), clip)


def lift_clips(job: Legalization) -> Iterator[Repair]:
    """Qualcomm's compiler may end with QNN_COMMON_ERROR_MEM_ALLOC on a reshape that rescales."""
    for node in job.model.graph.all_nodes():
        if op_rules(job.scheme(node)).rescales_moves and (moves := _moves_before(node)):
            nodes = [*moves, node]
            if not any(each.name in job.deployment.on_host for each in nodes):
                strategy = f"{node.op_type} goes before the reshapes of its input"
                lift = partial(_lift_original, node)
                yield Repair(nodes, strategy, True, lift, replaces=True, is_sure=True)


def lift_clip_after(value: ir.Value, scheme: Scheme, copy: WorkingCopy) -> None:
    """For a value of the copy that a repair has put between a reshape and its reader."""
    if op_rules(scheme).rescales_moves and (reader := sole_reader(value)) is not None:
        _lift(reader, copy)


def _moves_before(clip: ir.Node) -> list[ir.Node]:
    """The reshapes, in order, whose only use is to give a Relu or a Clip its input."""
    nodes = [clip]
    while is_standard(clip, "Relu", "Clip") and sole_reader(x := operands(nodes[0])[0]):
        node = x.producer()
        if node is None or not is_standard(node, *_RESHAPES) or node.graph is not clip.graph:
            break
        source = operands(node)[0]
        giver = source.producer()
        is_a_product = giver is not None and giver.op_type in WEIGHTED_OPS
        # Beside another reader it stays an op, which some chips lack in some types.
        if len(sizes_of(source)) > _MOST_AXES or not (is_a_product or sole_reader(source)):
            break
        nodes.insert(0, node)
    return nodes[:-1]


def _lift_original(original: ir.Node, copy: WorkingCopy) -> None:
    _lift(copy.node(original), copy)


def _lift(clip: ir.Node, copy: WorkingCopy) -> None:
    if not (moves := _moves_before(clip)):
        return
    x = operands(moves[0])[0]
    build = copy.names.builder(None, str(clip.name), x.dtype)
    for node in (clip, *moves):
        x = build.like(node, x, *node.inputs[1:])
    replace_nodes([*moves, clip], build.nodes)


def _curve_at(last: ir.Node) -> tuple[str, Sequence[ir.Node], ir.Value, Range] | None:
    """Its name, its nodes, its input, and where it is not flat."""
    for name in _WRITTEN_OUT if is_standard(last, "Mul", "Div", "Log") else ():
        if (found := match_at(last, name)) is not None:
            return name, found.nodes, found.values["x"], _FLAT_BEYOND[name]
    if is_standard(last, "HardSigmoid") and (settings := attributes_of(last))["alpha"] > 0:
        low, high = ((end - settings["beta"]) / settings["alpha"] for end in (0, 1))
        return last.op_type, [last], operands(last)[0], (low, high)
    if is_standard(last, *_FLAT_BEYOND) and (
        last.op_type != "Swish" or attributes_of(last)["alpha"] >= 1
    ):
        return last.op_type, [last], operands(last)[0], _FLAT_BEYOND[last.op_type]
    return None


def _clip(
    nodes: Sequence[ir.Node], x: ir.Value, bounds: Range, scheme: Scheme, copy: WorkingCopy
) -> None:
    readers, source, (low, high) = set(map(copy.node, nodes)), copy.value(x), bounds
    giver = source.producer()
    assert giver is not None and giver.graph is not None and x.dtype is not None
    build = copy.names.builder(giver.graph, str(nodes[-1].name), x.dtype)
    uses = [use for use in source.uses() if use.node in readers]
    clipped = build.clip(source, low, high if high < math.inf else None, x.dtype.numpy())
    giver.graph.insert_after(giver, build.nodes)
    for use in uses:
        use.node.replace_input_with(use.idx, clipped)
    lift_clip_after(source, scheme, copy)
