"""One program for arrays of any size, for source code that is written once and never made again.

Its arrays are row-major. Only what its meaning needs is guarded, so a call fails a guard only where
it would take other loops: a slice that runs past the end, say.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from tilewise._errors import TilewiseError
from tilewise.frontends.python.traced_function import TracedFunction
from tilewise.ir.dtypes import Shape
from tilewise.ir.graph import Graph
from tilewise.ir.layout import dense_layout
from tilewise.ir.loops import Buffer, Program, Space
from tilewise.ir.size_arithmetic import steps_to
from tilewise.ir.size_operators import EVALUATE
from tilewise.ir.symbols import Guard, Size, Symbols, guessing
from tilewise.ops.along.sizes import node_shapes
from tilewise.schedule.addresses import gathers_as_fetches
from tilewise.schedule.axes import assign_layouts
from tilewise.schedule.lowering import lower
from tilewise.schedule.reshapes import merges_as_views
from tilewise.schedule.storing import Hoisting, Stores

# An argument's number, and an axis of it.
_Axis = tuple[int, int]


def needed_guards(program: Program) -> list[Guard]:
    """What holds for sizes that differ holds where they happen to be equal, or 1, too."""
    return [guard for guard in program.symbols.guards() if guard.is_within]


def lower_for_any_size(
    traced_function: TracedFunction,
    example: Sequence[Shape],
    name_of: Callable[[int, int], str],
    primitives: Callable[[Sequence[Shape]], Graph],
    has_fixed_shapes: bool,
) -> Program:
    """`primitives` binds and expands the graph. `name_of` names the size of an argument's axis."""
    classes = [] if has_fixed_shapes else _classes(traced_function, example)

    def lowered(shapes: Sequence[Shape]) -> Program:
        symbols, sizes = Symbols(is_loose=True), [list(shape) for shape in example]
        given = {}
        for (number, axis), *others in classes:
            symbol = symbols.symbol(name_of(number, axis), shapes[number][axis])
            symbols.restrict(symbol, 0, math.inf)
            given[id(symbol)] = example[number][axis]
            for own, place in ((number, axis), *others):
                sizes[own][place] = symbol
        program = _lowered(traced_function, symbols, list(map(tuple, sizes)), primitives)
        if not all(_holds(guard, given) for guard in needed_guards(program)):
            raise _OtherLoopsError
        return program

    with suppress(TilewiseError):
        return lowered(_far_apart(traced_function, example, classes))
    classes = [axes for axes in classes if example[axes[0][0]][axes[0][1]] != 1]
    return lowered(example)


class _OtherLoopsError(TilewiseError):
    """Large arrays take other loops than the example does."""


def _fits(traced_function: TracedFunction, shapes: Sequence[Shape]) -> bool:
    with suppress(TilewiseError):
        return bool(traced_function.result_shapes(shapes))
    return False


def _resized(shapes: Sequence[Shape], axes: Sequence[_Axis], size: int) -> list[Shape]:
    return [
        tuple(size if (number, axis) in axes else own for axis, own in enumerate(shape))
        for number, shape in enumerate(shapes)
    ]


def _classes(traced_function: TracedFunction, example: Sequence[Shape]) -> list[list[_Axis]]:
    """The axes that must have one size. Those of size 1 are broadcast, but for a batch of one."""
    symbols = Symbols()
    shapes = [
        tuple(symbols.symbol("", size) if size > 1 else size for size in shape) for shape in example
    ]
    classes = {
        id(size): [(number, axis)]
        for number, shape in enumerate(shapes)
        for axis, size in enumerate(shape)
        if isinstance(size, Size)
    }
    traced_function.result_shapes(shapes)
    for first, second, low, high, is_within in symbols.guards():
        ours, theirs = classes.get(id(first)), classes.get(id(second))
        if is_within and low == high == 0 and ours and theirs and ours is not theirs:
            ours += theirs
            classes = {key: ours if axes is theirs else axes for key, axes in classes.items()}
    found = sorted({id(axes): sorted(axes) for axes in classes.values()}.values())

    rank = max(map(len, example), default=0)
    leading = [(number, 0) for number, shape in enumerate(example) if shape[:1] == (1,)]
    widest = [(number, 0) for number, shape in enumerate(example) if rank == len(shape) > 0]
    if widest and set(widest) <= set(leading):
        for axes in (leading, widest):
            if _fits(traced_function, _resized(example, axes, next(_primes()))):
                return [axes, *found]
    return found


def _primes() -> Iterator[int]:
    return (n for n in range(101, 10_000) if all(n % factor for factor in range(2, 100)))


def _far_apart(
    traced_function: TracedFunction, example: Sequence[Shape], classes: Sequence[Sequence[_Axis]]
) -> Sequence[Shape]:
    """Shapes in which no two sizes are equal by chance, and each still has its divisors."""
    shapes = example
    for axes, prime in zip(classes, _primes(), strict=False):
        number, axis = axes[0]
        if _fits(traced_function, other := _resized(shapes, axes, example[number][axis] * prime)):
            shapes = other
    return shapes


def _lowered(
    traced_function: TracedFunction,
    symbols: Symbols,
    arguments: Sequence[Shape],
    primitives: Callable[[Sequence[Shape]], Graph],
) -> Program:
    results, graph = traced_function.result_shapes(arguments), primitives(arguments)
    buffers = [
        Buffer(space, *dense_layout(node.dtype, shape))
        for space, nodes, shapes in (
            (Space.ARGUMENT, graph.inputs, arguments),
            (Space.RESULT, graph.outputs, results),
        )
        for node, shape in zip(nodes, shapes, strict=True)
    ]
    layouts = [buffer.layout for buffer in buffers[: len(arguments)]]
    graph = merges_as_views(gathers_as_fetches(graph, layouts), layouts)
    shapes = node_shapes(graph, arguments)
    with guessing(symbols):
        stores = Stores(graph, shapes, results, Hoisting(0), allowed=(), spare_elements=0)
    program, _ = lower(Program(symbols, (), buffers), graph, shapes, stores)
    with guessing(symbols):
        return assign_layouts(program)


def _holds(guard: Guard, values: dict[int, int]) -> bool:
    """`values` has each symbol's, by its identity."""

    def value(number: Any) -> int:
        for size, (kind, first, second) in steps_to(number, lambda size: id(size) in values):
            values[id(size)] = EVALUATE[kind](value(first), value(second))
        return values[id(number)] if isinstance(number, Size) else int(number)

    return bool(guard.low <= value(guard.first) - value(guard.second) <= guard.high)
