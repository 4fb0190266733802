"""What an operation gives for operands of known types, and whether it can be fused.

NumPy itself is asked, on miniature arrays. An operation is fused only if its
trace agrees with that. Anything else runs in NumPy, which has the right error too.
"""

import operator
from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tilewise._errors import TilewiseError, UnsupportedError
from tilewise.frontends.python.membrane.vocabulary import makes_from_sizes
from tilewise.ir.dtypes import FLOATS, HALVES, DType, Shape, is_bfloat16, is_int4
from tilewise.ir.graph import Graph
from tilewise.ir.layout import dense_layout
from tilewise.ir.symbols import Size
from tilewise.ops.along.registry import AXIS_OPS, Form
from tilewise.ops.along.sizes import node_shapes
from tilewise.ops.movement.gathers import CHECKED, TRUSTED
from tilewise.ops.reductions.contraction import PRODUCT_SUMS
from tilewise.ops.registry import OPS
from tilewise.runtime.recording.inference.operations import OPERAND, Operation, constant, is_our_op
from tilewise.runtime.recording.inference.tapes import detached, single, traced
from tilewise.runtime.recording.inference.typed import (
    SMALLEST_SYMBOL,
    Typed,
    fixed,
    has_symbols,
    hinted,
)

# Sizes are cut to the first, or if a table in the call must match them, to the second.
_MINIATURE_SIZES = (SMALLEST_SYMBOL, 129)
_SERIAL_PASSES = {CHECKED: 4, TRUSTED: 4, "searchsorted": 32, "cumsum": 4, "cumprod": 4}
# The miniature of an operand is 1.
_SMALL_DDOF = [
    OPERAND,
    *(constant(kind(n)) for kind in (int, float) for n in range(SMALLEST_SYMBOL)),
]


class Role(Enum):
    NEW = auto()
    VIEW = auto()
    # It returns the operand itself.
    SAME = auto()
    UPDATE = auto()


class Weight(NamedTuple):
    """What an operation asks of NumPy, for each element."""

    # Passes over the data, and how many of them are transcendental.
    passes: int = 0
    costly: int = 0
    has_axes: bool = False
    # Whether NumPy gives the same bits.
    is_exact: bool = True
    # Whether it sums a product's terms.
    is_product: bool = False


class Outcome(NamedTuple):
    role: Role
    results: tuple[Typed, ...]
    # tuple or list, if there are several results.
    container: type | None = None
    weight: Weight = Weight()
    # The operand that is returned or updated.
    operand: int = 0
    gives_none: bool = False
    # Whether NumPy hands the result over as a Python number.
    gives_number: bool = False
    # Of each view: where it starts, in bytes. And whether one can be written through.
    offsets: tuple[int, ...] = ()
    is_writable: bool = True


class _Answer(NamedTuple):
    """NumPy's. Each result is (kind, dtype, its axes from the outermost in memory)."""

    results: tuple[tuple[type, DType, tuple[int, ...]], ...]
    container: type | None
    same: int | None
    gives_number: bool = False


class _Miniature(NamedTuple):
    kind: type
    dtype: DType
    shape: Shape
    # The axes that have strides, from the outermost. NumPy heeds those of empty axes too.
    order: tuple[int, ...]
    has_gaps: bool

    def made(self, are_indices: bool) -> Any:
        if self.kind is Size:
            return self.shape[0]
        if self.kind is not np.ndarray:
            return self.kind(1)
        sizes = (self.shape[axis] or 2 for axis in self.order)
        value = not (are_indices and self.dtype.kind in "iu")
        block = np.full((*sizes, 1 + self.has_gaps), value, self.dtype)
        strides = dict(zip(self.order, block.strides, strict=False))
        return as_strided(block, self.shape, [strides.get(n, 0) for n in range(len(self.shape))])


def _miniature(typed: Typed, most: int) -> _Miniature:
    kind, dtype, shape, strides = typed
    axes = [axis for axis, size in enumerate(shape) if size != 1 and strides[axis]]
    order = tuple(sorted(axes, key=lambda axis: -abs(strides[axis])))
    step, has_gaps = dtype.itemsize, False
    for axis in reversed(order):
        has_gaps, step = has_gaps or strides[axis] != step, step * shape[axis]
    cut = tuple(most if size >= most else operator.index(size) for size in shape)
    return _Miniature(kind, dtype, cut, order, has_gaps)


@lru_cache(maxsize=1024)
def _asked(operation: Operation, miniatures: tuple[_Miniature, ...]) -> _Answer | str:
    are_indices = operation.function.__name__.lstrip(".") in ("getitem", "take", "take_along_axis")
    operands = [miniature.made(are_indices) for miniature in miniatures]
    try:
        with np.errstate(all="ignore"):
            returned = operation.call(operation.function, operands)
    except Exception as error:
        return str(error)
    container = type(returned) if type(returned) in (tuple, list) else None
    results = returned if container else [] if returned is None else [returned]
    same = next((n for n, given in enumerate(operands) if given is returned), None)
    if same is not None and type(returned) is np.ndarray:
        return _Answer((), None, same)
    described = []
    for result in results:
        if type(result) in (bool, int):
            result = np.array(result)[()]
        if type(result) is not np.ndarray and not isinstance(result, np.generic):
            return f"it gives a {type(result).__name__}"
        if any(np.may_share_memory(result, given) for given in operands):
            return "its result shares memory with an operand"
        order = range(result.ndim)
        if not result.flags.c_contiguous:
            order = sorted(order, key=lambda axis: -abs(result.strides[axis]))  # type: ignore[assignment]
        described.append((type(result), result.dtype, tuple(order)))
    return _Answer(tuple(described), container, None, type(returned) in (bool, int))


def ask_numpy(operation: Operation, operands: Sequence[Typed]) -> _Answer:
    # A few elements may be fewer than `ddof`, and NumPy would warn of that.
    parts = zip(reversed(operation.keywords), reversed(operation.template or ()), strict=False)
    has_ddof = any(key in ("ddof", "correction") and part not in _SMALL_DDOF for key, part in parts)
    for most in _MINIATURE_SIZES[has_ddof:]:
        answer = _asked(operation, tuple(_miniature(typed, most) for typed in operands))
        if not isinstance(answer, str):
            return answer
        if all(size <= most for typed in operands for size in typed.shape):
            break
    raise UnsupportedError(f"NumPy's own rules keep this from being fused: {answer}")


def _weight(graph: Graph) -> Weight:
    ops = [node for node in graph.nodes if node.op in OPS and node.op != "duplicate"]
    along = [node for node in graph.nodes if node.op in AXIS_OPS]
    folds = [node for node in along if AXIS_OPS[node.op].form in (Form.REDUCED, Form.SAME)]
    costly = sum(bool(OPS[node.op].precise) and node.dtype in FLOATS for node in ops)
    has_halves = any(node.dtype in HALVES for node in graph.nodes)
    is_exact = not (costly or has_halves or any(AXIS_OPS[node.op].approximates for node in folds))
    passes = min(len(ops), 4) + len(folds) + any(node.op == "cast" for node in graph.nodes)
    is_product = any(node.op in PRODUCT_SUMS for node in folds)
    # NumPy takes such elements one at a time.
    serial = sum(_SERIAL_PASSES.get(node.op, 0) for node in along)
    return Weight(passes + serial, costly + has_halves, bool(along), is_exact, is_product)


@lru_cache(maxsize=4096)
def outcome_of(operation: Operation, operands: tuple[Typed, ...]) -> Outcome | TilewiseError:
    """The results' types, or why the call can't be fused."""
    return attempt(_outcome, operation, operands)


_Inference: TypeAlias = Callable[[Operation, tuple[Typed, ...]], Outcome]


def attempt(
    infer: _Inference, operation: Operation, operands: tuple[Typed, ...]
) -> Outcome | TilewiseError:
    """What can't be inferred in symbols is inferred for the sizes at hand, which are then fixed."""
    outcome = _caught(infer, operation, operands)
    if isinstance(outcome, TilewiseError) and any(map(has_symbols, operands)):
        outcome = _caught(infer, operation, tuple(map(hinted, operands)))
        if isinstance(outcome, Outcome):
            for typed in operands:
                fixed(typed)
    return outcome


def _caught(infer: _Inference, *arguments: Any) -> Outcome | TilewiseError:
    try:
        return infer(*arguments)
    except TilewiseError as error:
        return detached(error)
    except Exception as error:  # A form was called in a way that it does not know.
        return UnsupportedError(f"This can't be fused: {error}")


def _outcome(operation: Operation, operands: tuple[Typed, ...]) -> Outcome:
    count = len(operands)
    traces = traced(single(operation, count), operands)
    if traces.written:
        return _update_outcome(operation, operands, traces.written)
    graph = traces.graph
    known = node_shapes(graph, [typed.shape for typed in operands] or [()])
    own = [(node.dtype, known[node]) for node in graph.outputs]
    is_ours = is_our_op(operation.function)
    gives_number = False
    if is_ours or makes_from_sizes(operation.function):
        kinds = [np.ndarray if shape or not is_ours else dtype.type for dtype, shape in own]
        model = next((typed for typed in operands if is_ours and typed.shape == own[0][1]), None)
        order = _miniature(model, SMALLEST_SYMBOL).order if model else ()
        answers = [
            (kind, dtype, order if len(order) == len(shape) else tuple(range(len(shape))))
            for kind, (dtype, shape) in zip(kinds, own, strict=True)
        ]
    else:
        answer = ask_numpy(operation, operands)
        if answer.same is not None:
            return Outcome(Role.SAME, (), operand=answer.same)
        answers, gives_number = list(answer.results), answer.gives_number
        traces = traces._replace(container=answer.container)
    # NumPy's promotion knows nothing of these dtypes.
    is_foreign = any(is_bfloat16(typed.dtype) or is_int4(typed.dtype) for typed in operands)
    results = []
    for (dtype, shape), (kind, their_dtype, order) in zip(own, answers, strict=True):
        if len(order) != len(shape) or (their_dtype != dtype and not is_foreign):
            raise UnsupportedError(f"NumPy gives {their_dtype.name} with {len(order)} axes here.")
        kind = kind if kind is np.ndarray else dtype.type
        results.append(Typed(kind, *dense_layout(dtype, shape, list(order))))
    weight = _weight(graph)
    if operation.function.__name__.endswith(("_like", "copy")):
        weight = weight._replace(passes=0)
    return Outcome(Role.NEW, tuple(results), traces.container, weight, 0, False, gives_number)


def _update_outcome(
    operation: Operation, operands: tuple[Typed, ...], written: tuple[int, ...]
) -> Outcome:
    place = written[0]
    answer, target = ask_numpy(operation, operands), operands[place]
    if set(written) != {place} or answer.results or target.kind is not np.ndarray:
        raise UnsupportedError("It writes to several arrays, or to a scalar.")
    graph = traced(single(operation._replace(target=place), len(operands)), operands).graph
    shape = node_shapes(graph, [typed.shape for typed in operands])[graph.outputs[0]]
    if shape != target.shape:
        raise _ShapeError(f"A result of the shape {shape} can't be written to {target.shape}.")
    weight = _weight(graph)
    return Outcome(Role.UPDATE, (target,), None, weight, place, gives_none=answer.same is None)


class _ShapeError(TilewiseError, ValueError):
    pass
