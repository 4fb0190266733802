"""Write a Reciprocal as a Div, for a toolchain that would round its 1 to the input's grid."""

from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from tilewise.npu.graph.constants import is_standard
from tilewise.npu.graph.editing import replace_nodes
from tilewise.npu.graph.values import operands
from tilewise.npu.legalize.job import Legalization
from tilewise.npu.legalize.repairs.repair import Repair, WorkingCopy
from tilewise.npu.quantize.quantizers import op_rules
from tilewise.npu.quantize.schemes import tensor_grid


def spell_out_reciprocals(job: Legalization) -> Iterator[Repair]:
    for node in job.model.graph.all_nodes():
        scheme = job.scheme(node)
        if not (is_standard(node, "Reciprocal") and op_rules(scheme).rounds_reciprocal_s_one):
            continue
        seen = job.calibration.get(operands(node)[0])
        if seen is not None and tensor_grid(scheme, seen.range).snap(1.0) != 1:
            yield Repair([node], "Reciprocal as a Div of 1", True, partial(_divide, node))


def _divide(original: ir.Node, copy: WorkingCopy) -> None:
    node = copy.node(original)
    (x,) = operands(node)
    build = copy.names.builder(None, str(node.name), x.dtype)
    build.op("Div", 1.0, x)
    replace_nodes([node], build.nodes)
