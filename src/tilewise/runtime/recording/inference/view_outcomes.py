"""Where the elements of a view lie, and whether a reshape is a view at all.

NumPy itself is asked, on an array with no memory. Where sizes are symbols, its answer is then
derived again from the trace, in those symbols.
"""

import operator
from functools import lru_cache

import numpy as np

from tilewise._errors import TilewiseError, UnsupportedError
from tilewise.ir.dtypes import Shape
from tilewise.ir.index_map import first_offset, loop_strides
from tilewise.ir.layout import dense_layout
from tilewise.ir.node import INPUT, Node
from tilewise.ir.symbols import hint
from tilewise.ops.along.sizes import node_shapes, rows_of
from tilewise.ops.movement.views import view_of
from tilewise.runtime.recording.inference.operations import Operation, constant, decoded
from tilewise.runtime.recording.inference.outcomes import Outcome, Role, Weight, attempt
from tilewise.runtime.recording.inference.tapes import single, traced
from tilewise.runtime.recording.inference.typed import (
    Typed,
    ghost,
    has_symbols,
    hinted,
    is_contiguous,
    lies_as,
)

RESHAPES = ("reshape", ".reshape", "ravel", ".ravel")


@lru_cache(maxsize=4096)
def view_outcome(operation: Operation, operands: tuple[Typed, ...]) -> Outcome | TilewiseError:
    """What a view of an array with these sizes gives, or the error that keeps it from fusing."""
    return attempt(_view_outcome, operation, operands)


def _view_outcome(operation: Operation, operands: tuple[Typed, ...]) -> Outcome:
    if not any(map(has_symbols, operands)):
        return _numpys_outcome(operation, operands)
    outcome = _numpys_outcome(operation, tuple(map(hinted, operands)))
    graph, base = traced(single(operation, len(operands)), operands).graph, operands[0]
    shapes = node_shapes(graph, [typed.shape for typed in operands])
    if outcome.role is Role.SAME:
        return outcome
    results, offsets = [], []
    for place, (node, own) in enumerate(zip(graph.outputs, outcome.results, strict=True)):
        # No index map tells the strides of an empty view. They hold while its base has no symbols.
        if (
            outcome.role is Role.VIEW
            and not has_symbols(base)
            and 0 in own.shape
            and 0 in shapes[node]
        ):
            results.append(own._replace(shape=tuple(shapes[node])))
            offsets.append(outcome.offsets[place])
            continue
        is_copy = operation.function.__name__.endswith("ravel") and not is_contiguous(base)
        strides, offset = (None, 0) if is_copy else _placed(node, shapes, base.strides)
        if outcome.role is Role.NEW and (strides is None or not own.shape):
            strides = dense_layout(own.dtype, shapes[node]).strides
        elif strides is None or (hint(offset),) != outcome.offsets[place : place + 1]:
            raise UnsupportedError("NumPy's view starts elsewhere.")
        # An empty view has strides too, which no index map tells.
        if 0 in own.shape or not lies_as(own, tuple(map(hint, strides))):
            raise UnsupportedError("NumPy's view has other strides.")
        results.append(own._replace(shape=tuple(shapes[node]), strides=strides))
        offsets.append(offset)
    return outcome._replace(results=tuple(results), offsets=tuple(offsets[: len(outcome.offsets)]))


def _placed(node: Node, shapes: dict[Node, Shape], base: Shape) -> tuple[Shape | None, int]:
    """The strides and the offset of a view of an array with the strides `base`. None: a copy."""
    if node.op == INPUT:
        return base, 0
    strides, offset = _placed(node.args[0], shapes, base)
    if strides is None:
        return None, 0
    if node.op == "reshape":
        return _reshaped(shapes[node.args[0]], strides, shapes[node]), offset
    if node.op != "view":
        raise UnsupportedError(f"{node.op} is no view.")
    shape, source = view_of(rows_of(node, shapes))
    return loop_strides(strides, source, len(shape)), offset + first_offset(strides, source)


def _reshaped(shape: Shape, strides: Shape, wanted: Shape) -> Shape | None:
    """Axes can be merged only where each goes on from the one further in."""
    axes = [(size, step) for size, step in zip(shape, strides, strict=True) if size != 1]
    # The elements that are merged, those of them that the new axes cover, and the first's step.
    merged = covered = 1
    step, found = 0, []
    for size in reversed(wanted):
        if size != 1 and covered == merged:
            (merged, step), covered = axes.pop(), 1
        found.append(step * covered)
        covered *= size
        while covered > merged or (size != 1 and merged % covered):
            length, own = axes.pop()
            if own != step * merged:
                return None
            merged *= length
    return tuple(reversed(found))


def _numpys_outcome(operation: Operation, operands: tuple[Typed, ...]) -> Outcome:
    operand, sizes = operands[0], [typed.shape[0] for typed in operands[1:]]
    traces = traced(single(operation, len(operands)), operands)
    known = node_shapes(traces.graph, [typed.shape for typed in operands])
    own = [(node.dtype, tuple(known[node])) for node in traces.graph.outputs]
    base, name = ghost(operand), operation.function.__name__
    weight = Weight(has_axes=True)
    if name in RESHAPES:
        [(dtype, shape)] = own
        if constant("F") in (operation.template or ()) or "copy" in operation.keywords:
            raise UnsupportedError(f"{name} is fused only in row-major order, with no copy=.")
        try:
            is_view = is_contiguous(operand) or name.endswith("reshape")
            returned = np.reshape(base, shape, copy=False) if is_view else None
        except ValueError:
            returned = None
        if returned is None:
            return Outcome(
                Role.NEW, (Typed(np.ndarray, *dense_layout(dtype, shape)),), None, weight
            )
    elif operation.function is operator.getitem and not own[0][1]:
        index = decoded(operation.template[1], iter(sizes))  # type: ignore[index]
        if ... not in index:  # NumPy gives a single element as a scalar, which is a copy.
            [(dtype, _)] = own
            return Outcome(Role.NEW, (Typed(dtype.type, dtype, (), ()),), None, weight)
        returned = base[index]
    elif not operand.shape and (name == "flip" or not (operand.kind is np.ndarray or own[0][1])):
        raise UnsupportedError(f"{name} gives a scalar here.")
    else:
        returned = operation.call(operation.function, [base, *sizes])
    if returned is base and operand.kind is np.ndarray:
        return Outcome(Role.SAME, ())
    container = type(returned) if type(returned) in (tuple, list) else None
    views = returned if container else [returned]
    if [(view.dtype, view.shape) for view in views] != own:
        raise UnsupportedError(f"NumPy's {name} gives another shape here.")
    return Outcome(
        Role.VIEW if operand.kind is np.ndarray else Role.NEW,
        tuple(Typed(np.ndarray, view.dtype, view.shape, view.strides) for view in views),
        container,
        weight,
        offsets=tuple(view.ctypes.data - base.ctypes.data for view in views),
        is_writable=all(view.flags.writeable for view in views)
        and name not in (*RESHAPES, ".view"),
    )
