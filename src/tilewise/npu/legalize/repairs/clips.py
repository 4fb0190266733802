"""Clip a curve's input where the curve is flat, so that its codes are spent where they count."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from tilewise.frontends.onnx.nodes import attributes_of
from tilewise.npu.check.arguments import at_rank
from tilewise.npu.graph.constants import is_standard
from tilewise.npu.graph.values import operands, sole_reader
from tilewise.npu.legalize.job import Legalization
from tilewise.npu.legalize.repairs.repair import Repair, WorkingCopy
from tilewise.npu.patterns.spellings import match_at
from tilewise.npu.quantize.calibration import Range
from tilewise.npu.quantize.grids import IntegerGrid
from tilewise.npu.quantize.schemes import is_integer, tensor_grid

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
            yield Repair(
                nodes, strategy, name.startswith("Hard"), partial(_clip, nodes, x, low, high)
            )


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
    nodes: Sequence[ir.Node], x: ir.Value, low: float, high: float, copy: WorkingCopy
) -> None:
    readers, source = set(map(copy.node, nodes)), copy.value(x)
    giver = source.producer()
    assert giver is not None and giver.graph is not None and x.dtype is not None
    build = copy.names.builder(giver.graph, str(nodes[-1].name), x.dtype)
    uses = [use for use in source.uses() if use.node in readers]
    clipped = build.clip(source, low, high if high < math.inf else None, x.dtype.numpy())
    giver.graph.insert_after(giver, build.nodes)
    for use in uses:
        use.node.replace_input_with(use.idx, clipped)
