"""The class of layouts that one schedule serves.

Ranks, dtypes and tiny sizes are part of it. Every other size is a symbol, and so is each stride
that does not follow from the sizes. The passes narrow the class by the guards that they leave.
"""

from collections.abc import Sequence

from tilewise.ir.layout import Layout, dense_layout
from tilewise.ir.loops import Buffer, Program, Space
from tilewise.ir.symbols import Symbols

# Channels and coordinates get code of their own, and so do steps over that many elements.
_LARGEST_CONSTANT = 4


def generalized(
    layouts: Sequence[Layout], addresses: Sequence[int], argument_count: int
) -> Program:
    """A program with no body yet. The layouts are the arguments', and then those of `out`."""
    symbols, buffers, parameters = Symbols(), [], []
    # Equal numbers share a symbol, since the kernel is likely to depend on their being equal.
    sizes: dict[int, int] = {}
    strides: dict[int, int] = {}

    def tied(parameter: int, value: int) -> int:
        if parameter is not value:
            symbols.restrict(parameter - value, 0, 0)  # type: ignore[arg-type]
        return value

    for number, ((dtype, shape, steps), address) in enumerate(zip(layouts, addresses, strict=True)):
        given_sizes = [symbols.symbol(f"n{number}_{n}", size) for n, size in enumerate(shape)]
        given_steps = [symbols.symbol(f"s{number}_{n}", step) for n, step in enumerate(steps)]
        own_shape = tuple(
            tied(symbol, sizes.setdefault(size, symbol) if symbol > _LARGEST_CONSTANT else size)
            for symbol, size in zip(given_sizes, shape, strict=True)
        )
        own_steps = list(dense_layout(dtype, own_shape).strides)
        long_axes = [] if 0 in shape else [axis for axis, size in enumerate(shape) if size > 1]
        # The strides at which an axis would go on where one further in has ended.
        onward: dict[int, int] = {}
        for axis in sorted(long_axes, key=lambda axis: abs(steps[axis])):
            step, symbol = steps[axis], given_steps[axis]
            if abs(step) in onward:
                value = onward[abs(step)] * (1 if step > 0 else -1)
            elif abs(step) <= _LARGEST_CONSTANT * dtype.itemsize:
                value = step
            else:
                value = strides.setdefault(step, symbol)
            own_steps[axis] = tied(symbol, value)
            onward[abs(step) * shape[axis]] = abs(value) * own_shape[axis]
        start = symbols.symbol(f"address{number}", address)
        space = Space.ARGUMENT if number < argument_count else Space.RESULT
        buffers.append(Buffer(space, dtype, own_shape, tuple(own_steps), start))
        parameters.append((start, *given_sizes, *given_steps))
    return Program(symbols, tuple(parameters), buffers)
