"""Take IsNaN out of `Where(IsNaN(softmax), 0, softmax)`, which exporters write after attention.

The softmax of finite scores is NaN only in a row that is minus infinity throughout. If no row can
be, the guard goes. Otherwise it sets the masked entries to zero, as they are in every other row.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir

from tilewise.npu.graph.builder import NodeBuilder
from tilewise.npu.graph.constants import constant_value, uniform_constant
from tilewise.npu.graph.editing import replace_nodes
from tilewise.npu.graph.values import is_closed, operands
from tilewise.npu.legalize.job import Legalization
from tilewise.npu.legalize.repairs.repair import Repair, WorkingCopy
from tilewise.npu.legalize.repairs.terms import MaskedSoftmax, Term
from tilewise.npu.patterns.matcher import Match, Pattern, match

_GUARD: Pattern = ("Where", ("IsNaN", "x"), "zero", "x")


def remove_guards(job: Legalization, softmaxes: Iterable[MaskedSoftmax]) -> Iterator[Repair]:
    for masked in softmaxes:
        output, term = masked.softmax.output, masked.term
        guards = (
            found for node in output.consumers() for found in match([_GUARD], node.outputs[0])
        )
        for guard in guards:
            zero, result = guard.values["zero"], guard.nodes[-1].outputs[0]
            fits = (
                guard.values["x"] is output and is_closed(guard.nodes) and not masked.softmax.is_log
            )
            if (
                not fits
                or uniform_constant(zero) != 0
                or _shape(job, result) != _shape(job, output)
            ):
                continue
            assert output.dtype is not None
            may_overflow = term.depth < -1.5 * float(np.finfo(output.dtype.numpy()).max)
            if not (masked.may_be_blank and may_overflow):
                if output in job.calibration and job.calibration[output].all_finite:
                    strategy = "a guard against NaN that can't fire is deleted"
                    yield Repair(guard.nodes, strategy, True, partial(_delete, guard), is_sure=True)
            elif _is_traceable(term):
                strategy = "a guard against NaN goes by the mask, which alone makes it fire"
                rewrite = partial(_go_by_mask, guard, term)
                yield Repair(guard.nodes, strategy, True, rewrite, is_sure=True)


def _shape(job: Legalization, value: ir.Value) -> tuple[int, ...] | None:
    return job.calibration[value].shape if value in job.calibration else None


def _is_traceable(term: Term) -> bool:
    """Whether all that is masked is minus infinity, and comes from constants."""
    leaves = [
        each
        for each in term.walk()
        if each.depth and each.kind in ("constant", "opaque", "product")
    ]
    is_clamped = any(each.kind == "clamp" for each in term.walk())
    return not is_clamped and all(
        leaf.kind == "constant" and leaf.depth == -math.inf for leaf in leaves
    )


def _delete(guard: Match, copy: WorkingCopy) -> None:
    test, where = map(copy.node, guard.nodes)
    result, x = where.outputs[0], operands(test)[0]
    assert where.graph is not None
    if x.is_graph_output():
        build = copy.names.builder(where.graph, str(where.name), x.dtype)
        build.op("Identity", x)
        replace_nodes([test, where], build.nodes)
        return
    result.replace_all_uses_with(x, replace_graph_outputs=True)
    where.graph.remove([where, test], safe=True)
    x.name = result.name


def _go_by_mask(guard: Match, term: Term, copy: WorkingCopy) -> None:
    test, where = map(copy.node, guard.nodes)
    x, zero = operands(test)[0], operands(where)[1]
    build = copy.names.builder(where.graph, str(where.name))
    while (
        term.kind == "sum"
        and len(masks := [each for each in term.operands.values() if each.depth]) == 1
    ):
        (term,) = masks
    blocked = [index for index, part in term.operands.items() if part.depth]
    if term.kind == "choice" and len(blocked) == 1 and term.operands[blocked[0]].plain is None:
        condition = copy.value(operands(term.node)[0])
        build.op("Where", condition, *((zero, x) if blocked == [1] else (x, zero)))
    else:
        build.op(
            "Where", build.op("Cast", _count_masks(term, copy, build), to=ir.DataType.BOOL), zero, x
        )
    replace_nodes([test, where], build.nodes)


def _count_masks(
    term: Term, copy: WorkingCopy, build: NodeBuilder, *, is_moved: bool = False
) -> ir.Value:
    """Not zero where the term is minus infinity. If it `is_moved`, it has the term's shape."""
    typed = replace(build, dtype=term.value.dtype)
    if term.kind == "constant":
        array = constant_value(term.value)
        assert array is not None
        return build.constant(np.isinf(array), array.dtype)
    if not term.depth:
        assert term.value.dtype is not None
        zero = build.constant(0, term.value.dtype.numpy())
        return typed.op("Mul", copy.value(term.value), zero) if is_moved else zero
    is_moved |= term.kind == "move"
    counts = {
        index: _count_masks(part, copy, build, is_moved=is_moved)
        for index, part in term.operands.items()
    }
    if term.kind == "sum":
        return typed.op("Add", *counts.values())
    inputs = (
        counts.get(index) or (value and copy.value(value))
        for index, value in enumerate(term.node.inputs)
    )
    return build.like(term.node, *inputs)
