"""The input of a softmax, as a tree of scores and of the masks that block some of them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

import numpy as np
import onnx_ir as ir

from tilewise.frontends.onnx.tensors import Array
from tilewise.npu.graph.constants import Folding, constant_value, is_standard, uniform_constant
from tilewise.npu.graph.values import MOVING_OPS, holds_floats, operands
from tilewise.npu.legalize.job import Legalization
from tilewise.npu.legalize.repairs.repair import WorkingCopy
from tilewise.npu.patterns.softmax import Softmax, find_softmaxes
from tilewise.npu.quantize.calibration import Observed, Range
from tilewise.npu.simulation.ranges import measure_ranges

# A constant below this blocks an entry. Of a tensor that is computed, more is asked.
_DEEP, _DEEP_IF_COMPUTED, _DEEPER_THAN_HIGH = -99.0, -1e3, 100
_MOST_LEVELS = 24
_MOVES = (
    *(op for op in MOVING_OPS if op not in ("MaxPool", "Split")),
    "CastLike",
    "Trilu",
    "Concat",
)

Kind: TypeAlias = Literal[
    "plain", "constant", "product", "opaque", "sum", "choice", "clamp", "move"
]


@dataclass(frozen=True, eq=False)
class Term:
    """A tensor on the way to a softmax, where it arrives times `scale`.

    In those units, `plain` is the range of its entries that are not masked, and `depth` the least
    that masks make of one, or 0. `operands` are the terms among its node's inputs, by position.

    A *product* is a mask of 0 and 1 times a constant. Of an *opaque* mask only the range is known.
    A *choice* is a Where, and a *clamp* keeps a sum of masks from overflowing.
    """

    value: ir.Value
    scale: float
    kind: Kind
    plain: Range | None
    depth: float = 0.0
    operands: Mapping[int, "Term"] = field(default_factory=dict)

    @property
    def node(self) -> ir.Node:
        node = self.value.producer()
        assert node is not None
        return node

    @property
    def is_pure(self) -> bool:
        """Whether it is a mask and nothing else."""
        return self.depth < 0 and self.plain in (None, (0, 0))

    def walk(self) -> Iterator["Term"]:
        """Operands first."""
        for operand in self.operands.values():
            yield from operand.walk()
        yield self


class TermReader:
    def __init__(self, seen: Mapping[ir.Value, Observed], folding: Folding) -> None:
        self._seen, self._folding = seen, folding
        self._terms: dict[tuple[ir.Value, float], Term] = {}

    def read(self, value: ir.Value, scale: float = 1.0, level: int = 0) -> Term:
        """Each value is read once, since the ways to it can double at every sum."""
        if (value, scale) not in self._terms:
            self._terms[value, scale] = self._read(value, scale, level)
        return self._terms[value, scale]

    def _read(self, value: ir.Value, scale: float, level: int) -> Term:
        node, seen = value.producer(), self._seen.get(value)
        if node is None or is_standard(node, "Constant"):
            if (array := constant_value(value)) is not None and not value.is_graph_input():
                return _constant(value, array, scale)
        elif is_standard(node) and level < _MOST_LEVELS:
            term = self._of_node(node, scale, level + 1)
            # A mask that is fixed and blocks nothing is folded away.
            is_idle = self._folding.is_constant(value) and seen and seen.all_finite
            is_idle = is_idle and seen and min(end * scale for end in seen.range) > _DEEP
            if term is not None and term.depth and not is_idle:
                return term
        if seen is None:  # It was never finite, or never reached.
            return Term(value, scale, "opaque", None, -math.inf)
        low, high = sorted(end * scale for end in seen.range)
        if not seen.all_finite or low < min(_DEEP_IF_COMPUTED, -_DEEPER_THAN_HIGH * high):
            reach = max(high, 0.0)
            return Term(
                value, scale, "opaque", (-reach, reach), low if seen.all_finite else -math.inf
            )
        return Term(value, scale, "plain", (low, high))

    def _of_node(self, node: ir.Node, scale: float, level: int) -> Term | None:
        op, value, inputs = node.op_type, node.outputs[0], operands(node)

        def terms(scales: Mapping[int, float]) -> dict[int, Term]:
            return {
                index: self.read(inputs[index], scale * by, level) for index, by in scales.items()
            }

        if op in ("Add", "Sub"):
            parts = terms({0: 1, 1: 1 if op == "Add" else -1})
            ranges = [part.plain or (0, 0) for part in parts.values()]
            plain = ranges[0][0] + ranges[1][0], ranges[0][1] + ranges[1][1]
            return Term(value, scale, "sum", plain, parts[0].depth + parts[1].depth, parts)
        if op == "Where":
            return _either(value, scale, "choice", terms({1: 1, 2: 1}))
        if op in ("Mul", "Div"):
            for index in (1, 0) if op == "Mul" else (1,):
                number = uniform_constant(inputs[index])
                if number is None or not number or not np.isfinite(number):
                    continue
                by, other = float(number) if op == "Mul" else 1 / float(number), inputs[1 - index]
                if op == "Mul" and self._is_switch(other, by * scale):
                    return Term(
                        value,
                        scale,
                        "product",
                        (0, 0),
                        -abs(by * scale),
                        {1 - index: Term(other, 0.0, "plain", (0, 0))},
                    )
                return _either(value, scale, "move", terms({1 - index: by}))
        if op in ("Max", "Clip") and len(inputs) == 2 and node.inputs[1] and scale > 0:
            bound = uniform_constant(inputs[1])
            if bound is not None and (floor := float(bound) * scale) < _DEEP:
                term = _either(value, scale, "clamp", terms({0: 1}))
                return replace(term, depth=max(term.depth, floor))
        if op in _MOVES and holds_floats(inputs[0]):
            moved = range(len(inputs) if op == "Concat" else 1)
            term = _either(value, scale, "move", terms(dict.fromkeys(moved, 1)))
            return replace(term, plain=term.plain or (0, 0)) if op == "Trilu" else term
        return None

    def _is_switch(self, value: ir.Value, factor: float) -> bool:
        """Whether it keeps between 0 and 1, or -1, so that this factor makes a mask of it."""
        array, seen = constant_value(value), self._seen.get(value)
        ends = seen.range if seen else None if array is None else (array.min(), array.max())
        return (
            -abs(factor) < _DEEP
            and ends is not None
            and all(-1 <= end * np.sign(factor) <= 0 for end in ends)
        )


def _constant(value: ir.Value, array: Array, scale: float) -> Term:
    entries = array.astype(np.float64) * scale
    shallow = entries[entries > _DEEP]
    plain = (float(shallow.min()), float(shallow.max())) if shallow.size else None
    if shallow.size == entries.size:
        return Term(value, scale, "plain", plain)
    return Term(value, scale, "constant", plain, float(entries.min()))


def _either(value: ir.Value, scale: float, kind: Kind, parts: Mapping[int, Term]) -> Term:
    """Each entry is one of the parts'."""
    ends = [end for part in parts.values() for end in part.plain or ()]
    plain = (min(ends), max(ends)) if ends else None
    return Term(value, scale, kind, plain, min(part.depth for part in parts.values()), parts)


@dataclass(frozen=True)
class MaskedSoftmax:
    """`may_be_blank` says whether some row may be masked throughout."""

    softmax: Softmax
    term: Term
    may_be_blank: bool

    @property
    def nodes(self) -> list[ir.Node]:
        """Those that make or apply a mask."""
        terms = (term for term in self.term.walk() if term.depth and term.operands)
        return list(dict.fromkeys(term.node for term in terms))


def read_softmaxes(job: Legalization) -> list[MaskedSoftmax]:
    """A mask that varies may block any row, whatever the data did. Of a fixed one, data tells."""
    folding = Folding(job.model)
    reader = TermReader(job.calibration, folding)
    softmaxes = [
        each for each in find_softmaxes(job.model.graph.all_nodes()) if each.x in job.calibration
    ]
    terms = {softmax: reader.read(softmax.x) for softmax in softmaxes}
    fixed = [
        softmax for softmax, term in terms.items() if term.depth and not _varies(term, folding)
    ]
    blank = _with_blank_rows(job, fixed) if fixed else set()
    return [
        MaskedSoftmax(softmax, term, softmax in blank if softmax in fixed else bool(term.depth))
        for softmax, term in terms.items()
    ]


def _varies(term: Term, folding: Folding) -> bool:
    """Whether the data has a say in which entries are masked."""
    if not term.depth or folding.is_constant(term.value):
        return False
    if term.kind == "choice" and not folding.is_constant(operands(term.node)[0]):
        return True
    return term.kind in ("product", "opaque") or any(
        _varies(each, folding) for each in term.operands.values()
    )


def _with_blank_rows(job: Legalization, softmaxes: Sequence[Softmax]) -> set[Softmax]:
    copy, tops = WorkingCopy(job.model), {}
    for softmax in softmaxes:
        first = copy.node(softmax.nodes[0])
        assert first.graph is not None
        build = copy.names.builder(first.graph, "tilewise/probe", softmax.x.dtype)
        tops[softmax] = build.along("ReduceMax", copy.value(softmax.x), softmax.axes)
        first.graph.insert_before(first, build.nodes)
    shapes = {
        tuple(array.shape for array in sample.values()): sample for sample, _ in job.first_cases
    }
    seen = measure_ranges(copy.model, tops.values(), shapes.values)
    return {
        softmax
        for softmax, top in tops.items()
        if top not in seen or not seen[top].all_finite or seen[top].low < _DEEP
    }
