"""Give a softmax's masks the least depth that still blocks, so that its scores keep their codes.

A row that is masked throughout keeps its result too. Under a mask of -1e9 that is an even spread,
since the sum loses the scores. So there the masked scores are set to zero.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from tilewise.npu.graph.builder import NodeBuilder
from tilewise.npu.graph.constants import constant_scalar, constant_value, uniform_constant
from tilewise.npu.graph.values import operands
from tilewise.npu.legalize.job import Legalization
from tilewise.npu.legalize.repairs.repair import Repair, WorkingCopy
from tilewise.npu.legalize.repairs.terms import MaskedSoftmax, Term
from tilewise.npu.quantize.schemes import is_integer

# A masked entry is left this far below the least that is not, so its weight is 6e-6 of that one.
_GAP = 12
# Depths are multiples of this, so that layers can share a mask.
_DEPTH_STEP = 6
_CODES = 2**8


def soften_masks(job: Legalization, softmaxes: Iterable[MaskedSoftmax]) -> Iterator[Repair]:
    for masked in softmaxes:
        term, softmax = masked.term, masked.softmax
        # The masked entries of a logarithm are results like any other.
        if (
            softmax.is_log
            or term.plain is None
            or term.kind == "opaque"
            or not is_integer(job.scheme(softmax.nodes[-1]))
        ):
            continue
        low, high = min(term.plain[0], 0), max(term.plain[1], 0)
        depth = -_DEPTH_STEP * math.ceil((high - low + _GAP) / _DEPTH_STEP)
        if term.depth < 2 * depth:
            note = (
                f"It holds while the scores span less than {-depth - _GAP // 2}. "
                f"In calibration they spanned {high - low:.3g}."
            )
            yield Repair(
                [*masked.nodes, *softmax.nodes],
                f"a mask of {depth} in place of {term.depth:.3g}",
                exact=False,
                apply=partial(_soften, masked, depth),
                notes=[note],
                # The scores have no code at all now. In a deep model, chance can hide that gain.
                is_sure=term.depth < -_CODES * (high - low),
            )


def _soften(masked: MaskedSoftmax, depth: float, copy: WorkingCopy) -> None:
    nodes = list(map(copy.node, masked.softmax.nodes))
    graph, old = nodes[0].graph, copy.value(masked.term.value)
    assert graph is not None
    build = copy.names.builder(graph, f"{nodes[-1].name}/mask")
    new = _Softener(copy, build, depth, masked.may_be_blank).write(masked.term)
    graph.insert_before(nodes[0], build.nodes)
    for use in list(old.uses()):
        if use.node in nodes:
            use.node.replace_input_with(use.idx, new)


@dataclass(frozen=True)
class _Softener:
    """Writes terms anew, since other nodes may read the old ones."""

    copy: WorkingCopy
    build: NodeBuilder
    depth: float
    may_be_blank: bool

    def write(self, term: Term, zeroed_by: Sequence[Term] = ()) -> ir.Value:
        """`zeroed_by` are masks that will be added, under which its scores are to be zero."""
        if term.is_pure:
            return self._once((term.value, term.scale), partial(self._write, term, ()))
        if term.kind in ("sum", "choice"):
            return self._write(term, zeroed_by)
        result = self._write(term, ())
        for mask in zeroed_by if term.plain != (0, 0) else ():
            result = self._op(
                term, "Mul", result, self._once(mask.value, partial(self._open, mask))
            )
        return result

    def _write(self, term: Term, zeroed_by: Sequence[Term]) -> ir.Value:
        value = self.copy.value(term.value)
        if not term.depth:
            return value
        floor = self.depth / term.scale
        bounds = (floor, None) if term.scale > 0 else (None, floor)
        if term.kind == "constant":
            array = constant_value(term.value)
            assert array is not None
            return self.build.constant(np.clip(array, *bounds), array.dtype)
        if term.kind in ("opaque", "clamp"):
            value = self.write(term.operands[0]) if term.operands else value
            assert term.value.dtype is not None
            return _typed(
                self.build.clip(value, bounds[0], bounds[1], term.value.dtype.numpy()), term
            )
        inputs: list[Any] = [operand and self.copy.value(operand) for operand in term.node.inputs]
        if term.kind == "product":
            (index,) = term.operands
            factor = uniform_constant(operands(term.node)[1 - index])
            assert factor is not None
            return self._op(term, "Mul", inputs[index], math.copysign(floor, factor))
        if term.kind == "choice" and (filled := self._filled(term, zeroed_by)) is not None:
            return filled
        if term.kind == "sum" and self.may_be_blank and not term.is_pure:
            zeroed_by = list(dict.fromkeys([*zeroed_by, *_absorbing(term)]))
        for index, operand in term.operands.items():
            inputs[index] = self.write(operand, zeroed_by)
        return _typed(self.build.like(term.node, *inputs), term)

    def _filled(self, term: Term, zeroed_by: Sequence[Term]) -> ir.Value | None:
        """Scores that a Where fills, as a sum. Rockchip runs that Where on the CPU, or crashes."""
        fills = [index for index, part in term.operands.items() if part.plain is None]
        if len(fills) != 1 or term.is_pure:
            return None
        (fill,), condition = fills, self.copy.value(operands(term.node)[0])
        scores = self.write(term.operands[3 - fill], zeroed_by)

        def choose(blocked: float, free: float) -> ir.Value:
            branches = (blocked, free) if fill == 1 else (free, blocked)
            return self._once(
                (condition, branches, term.value.dtype),
                lambda: self._op(term, "Where", condition, *branches),
            )

        if self.may_be_blank and math.isfinite(term.operands[fill].depth):
            scores = self._op(term, "Mul", scores, choose(0, 1))
        return self._op(term, "Add", scores, choose(self.depth / term.scale, 0))

    def _open(self, mask: Term) -> ir.Value:
        """1 where the mask lets an entry through, and 0 elsewhere."""
        if mask.kind == "choice" and all(
            constant_scalar(each.value) is not None for each in mask.operands.values()
        ):
            branches = (float(not each.depth) for each in mask.operands.values())
            return self._op(mask, "Where", self.copy.value(operands(mask.node)[0]), *branches)
        assert mask.value.dtype is not None
        floor = self.depth / mask.scale
        low, high = sorted((floor, floor * 2 / 3))
        clipped = self.build.clip(self.write(mask), low, high, mask.value.dtype.numpy())
        return self._op(mask, "Add", self._op(mask, "Mul", clipped, -3 / floor), 3.0)

    def _once(self, key: object, write: Callable[[], ir.Value]) -> ir.Value:
        key = key, self.depth, self.build.graph
        if key not in self.copy.shared:
            self.copy.shared[key] = write()
        return self.copy.shared[key]

    def _op(self, term: Term, op_type: str, *inputs: ir.Value | float) -> ir.Value:
        """In the term's type."""
        return replace(self.build, dtype=term.value.dtype).op(op_type, *inputs)


def _absorbing(term: Term) -> Iterator[Term]:
    """The masks in a sum that are finite, and so deep that what is added to them is lost."""
    for part in term.operands.values():
        assert part.value.dtype is not None
        if (
            part.is_pure
            and 1 <= -part.depth * float(np.finfo(part.value.dtype.numpy()).eps) < math.inf
        ):
            yield part
        elif part.kind == "sum":
            yield from _absorbing(part)


def _typed(value: ir.Value, like: Term) -> ir.Value:
    value.type = like.value.type
    return value
