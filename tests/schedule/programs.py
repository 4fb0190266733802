"""The schedule of a function's call, and random calls that one schedule must serve."""

import numpy as np

import tilewise as tw
from tests.numpy_programs import random_program
from tests.reduction_order import scrambled
from tilewise.runtime.arguments import host_layout
from tilewise.runtime.graph_kernel import specialized, traced_function_of
from tilewise.runtime.kernel import graph_of
from tilewise.schedule.pipeline import CPU, Operands, schedule


def as_graph(function):
    """One graph for the whole function, as a pickle or torch.compile has it."""
    return graph_of(tw.kernel(function))


def program_of(function, *arguments, out=(), device=CPU):
    def scheduled(kernel, values, _):
        arrays = (*values, *out)
        addresses = [array.ctypes.data if np.ndim(array) else None for array in arrays]
        operands = Operands(list(map(host_layout, arrays)), addresses)
        return schedule(traced_function_of(kernel, values), operands, device)

    return specialized(as_graph(function), arguments, scheduled)


def _outcome(function, arguments, **options):
    try:
        return function(*arguments, **options)
    except (ValueError, IndexError, TypeError) as error:
        return error


def differences_at_other_sizes(seed, shape, calls, wrap=lambda kernel: kernel):
    """One kernel is called on sizes near `shape`. It must give NumPy's results, or errors."""
    rng = np.random.default_rng(seed)
    function, _ = random_program(seed, shape, most=50 * np.prod(shape))
    kernel = wrap(as_graph(function))
    for _ in range(calls):
        sizes = [max(0, size + int(rng.integers(-4, 5)) * int(rng.integers(3))) for size in shape]
        arguments = [rng.integers(-3, 4, own).astype("f8") for own in (sizes, sizes[1:])]
        if rng.random() < 0.1:
            arguments = [scrambled(array, rng) for array in arguments]
        wanted, found = _outcome(function, arguments), _outcome(kernel, arguments)
        if isinstance(wanted, Exception) or isinstance(found, tw.UnsupportedError):
            # A graph has no step whose result is unused, nor its error. So a new kernel decides.
            if not isinstance(found, Exception):
                fresh = _outcome(as_graph(lambda *given: function(*given)), arguments)
                yield from [f"{sizes}: no error\n{function.source}"] * isinstance(fresh, Exception)
            continue
        if isinstance(found, Exception) or not all(map(np.array_equal, found, wanted)):
            yield f"{sizes}: {found}\n{function.source}"


_IN_PLACE = {
    "sum": lambda a, b: a + 2 * b,
    "centre": lambda a, b: a - b.sum(0) - a.max(-1, keepdims=True),
    "roll": lambda a, b: np.roll(a, 1, 0) + b[::-1],
    "row": lambda a, b: a - a[0] + b[:, :1],
    "edges": lambda a, b: _with_edges(a, b),
    "sweeps": lambda a, b: _after_sweeps(a, b),
}


def _with_edges(a, b):
    a = a.copy()
    a[0] = a[1] + b[0]
    a[:, -1] = a[:, 0]
    return a


def _after_sweeps(a, b):
    a = a.copy()
    for first in (1, 2):
        a[first:-1:2] = a[first - 1 : -2 : 2] + a[first + 1 :: 2] + b[first:-1:2]
    a[1:, 1:] -= a[:-1, :-1]
    return a


def _view(rng, memory, rows, columns):
    """Of few kinds, so that views often coincide, interleave or just touch."""
    steps = [int(rng.choice([1, 1, 1, 2, -1])) for _ in range(2)]
    view = (memory.T if rng.random() < 0.15 else memory)[:: steps[0], :: steps[1]]
    first = [int(rng.choice([0, 0, 1, size])) for size in (rows, columns)]
    return view[first[0] :, first[1] :][:rows, :columns]


def differences_in_place(
    seed, size, calls, run=lambda kernel, memory, views: kernel(*views[:2], out=views[2])
):
    """Arguments and `out` are views of one array, which must end as if they had been copies."""
    rng = np.random.default_rng(seed)
    name = list(_IN_PLACE)[seed % len(_IN_PLACE)]
    kernel, kinds = as_graph(_IN_PLACE[name]), rng.integers(2**30, size=3)
    for _ in range(calls):
        rows, columns = (int(rng.integers(max(3, size - 3), size + 1)) for _ in range(2))
        memory = rng.integers(-9, 9, (4 * size, 4 * size)).astype("f4")
        wanted, seeds = memory.copy(), rng.choice(kinds, 3, p=[0.7, 0.2, 0.1])
        ours, theirs = (
            [_view(np.random.default_rng(own), array, rows, columns) for own in seeds]
            for array in (memory, wanted)
        )
        theirs[2][...] = _IN_PLACE[name](theirs[0].copy(), theirs[1].copy())
        run(kernel, memory, ours)
        if not np.array_equal(memory, wanted):
            yield f"{name}: {[(view.shape, view.strides) for view in ours]}"
