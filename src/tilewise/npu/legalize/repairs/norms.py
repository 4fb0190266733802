"""Give a layer norm the one form in which Qualcomm's compiler takes it as a whole.

ONNX Runtime stores a scale that is an initializer in signed bits, like the weights, and the HTP
refuses that beside unsigned activations. One in a Constant node is stored like the activations.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx
import onnx_ir as ir

from tilewise.npu.check.arguments import at_rank
from tilewise.npu.graph.constants import constant_reader, constant_value, is_standard
from tilewise.npu.graph.editing import replace_nodes
from tilewise.npu.graph.values import operands, sizes_of, sole_reader
from tilewise.npu.legalize.job import Legalization
from tilewise.npu.legalize.opset import wants_whole_norms
from tilewise.npu.legalize.repairs.repair import Repair, WorkingCopy
from tilewise.npu.patterns.norms import LEAST_EPSILON, Norm, find_norms
from tilewise.targets.limits import Argument

_OP = "LayerNormalization"


@dataclass(frozen=True)
class _Whole:
    """A norm, with the nodes after it that apply its scale and its bias."""

    norm: Norm
    nodes: Sequence[ir.Node]
    scale: ir.Value | None
    bias: ir.Value | None


def keep_norms_whole(job: Legalization) -> Iterator[Repair]:
    if not (wants_whole_norms(job.deployment) and onnx.defs.has(_OP, job.model.opset_imports[""])):
        return
    for norm in find_norms(list(job.model.graph.all_nodes()), job.calibration):
        last, sizes = norm.nodes[-1], sizes_of(norm.x)
        is_op = is_standard(last, _OP)
        arguments = {**at_rank(len(sizes)), "Scale": Argument(weight=False)}
        if not (norm.is_layer_norm and job.deployment.runs(_OP, arguments)):
            continue
        if last.name in job.deployment.on_host or (is_op and last not in job.lacking):
            continue
        whole = _with_its_terms(norm)
        if all(term is None or _fits(term, norm) for term in (whole.scale, whole.bias)):
            strategy = "layer norm as one op, whose scale is stored like the activations"
            write = partial(_write, whole)
            is_sure = is_op or job.seeks_the_cheapest
            yield Repair(
                whole.nodes, strategy, norm.is_exact, write, replaces=True, is_sure=is_sure
            )


def _fits(term: ir.Value, norm: Norm) -> bool:
    """Whether it is a constant with one number for the row, or one for each entry."""
    array, sizes = constant_value(term), sizes_of(norm.x)
    if array is None or array.ndim > len(sizes) or not np.isfinite(array).all():
        return False
    return array.size == 1 or array.size == array.shape[-1] == sizes[-1]


def _with_its_terms(norm: Norm) -> _Whole:
    nodes, terms = list(norm.nodes), {"Mul": norm.scale, "Add": norm.bias}
    for op in terms if norm.bias is None else ():
        result = nodes[-1].outputs[0]
        after = sole_reader(result)
        if terms[op] or after is None or after.graph is not nodes[-1].graph:
            continue
        if is_standard(after, op):
            term = operands(after)[after.inputs[0] is result]
            if _fits(term, norm):
                terms[op] = term
                nodes.append(after)
    return _Whole(norm, nodes, *terms.values())


def _write(whole: _Whole, copy: WorkingCopy) -> None:
    """Other repairs may have changed the constants, or replaced the node that gives the input."""

    def current(value: ir.Value) -> ir.Value:
        reader = next(node for node in whole.nodes if value in node.inputs)
        return operands(copy.node(reader))[operands(reader).index(value)]

    norm, last = whole.norm, copy.node(whole.nodes[-1])
    assert norm.x.dtype is not None
    zeros = np.zeros(sizes_of(norm.x)[-1] or 0, norm.x.dtype.numpy())
    scale, bias = (
        zeros + (neutral if term is None else constant_reader(current(term))().ravel())
        for term, neutral in ((whole.scale, 1), (whole.bias, 0))
    )
    build = copy.names.builder(None, str(last.name), norm.x.dtype)
    unsigned = build.op("Constant", value=ir.tensor((scale * norm.gain).astype(zeros.dtype)))
    epsilon = max(norm.epsilon, LEAST_EPSILON)
    build.op(_OP, current(norm.x), unsigned, bias, axis=-1, epsilon=epsilon, stash_type=1)
    replace_nodes([last], build.nodes)
