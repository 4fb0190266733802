"""A function of traced values alone, traced once for each set of dtypes and run as one fused pass.

Ops, ONNX models, saved kernels and the segments of a recorded call are all such kernels. The
functions after the class are the only way in for the rest of Tilewise.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from tilewise._errors import BadTypeError, BadValueError
from tilewise.frontends.python.bindings import Binding
from tilewise.frontends.python.constants import NUMPY_SCALARS, are_arrays
from tilewise.frontends.python.traced_function import TracedFunction
from tilewise.frontends.python.tracer import CallForm, GraphFunction, Keywords, Options, Tracer
from tilewise.frontends.python.updates import applied
from tilewise.ops.guards import SpecializationError
from tilewise.ops.promotion import Operand
from tilewise.ops.registry import as_precision
from tilewise.ops.traced import Traced, as_traced, fresh, inline, recorder_of, scalar_operand
from tilewise.runtime.arguments import frameworks, operand_of
from tilewise.runtime.cache import CallCache
from tilewise.runtime.cpu.call import Entry, host_entry
from tilewise.runtime.indices import call_in_steps
from tilewise.runtime.specializing import Specializer
from tilewise.serialize.readers import restore
from tilewise.serialize.writer import save_tracer

_PYTHON_SCALARS = (float, int, bool)
_numbers = itertools.count()
_by_token: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()


def new_token(kernel: object) -> str:
    """Text that stands for this one kernel, where only plain data can go."""
    token = f"kernel {next(_numbers)}"
    _by_token[token] = kernel
    return token


class GraphKernel:
    def __init__(
        self, function: Callable[..., Any] | Tracer, *, precision: str | None = None
    ) -> None:
        if not isinstance(function, Tracer):
            function = Tracer(function, Options(precision and as_precision(precision)))  # type: ignore[arg-type]
        self._tracer, options = function, function.options
        self.__name__ = getattr(function.function, "__name__", "kernel")
        has_options = options.inplace or options.labels
        self._adapt = frameworks.call_with_options if has_options else frameworks.call
        self._form: CallForm = ()
        self._specializer: Specializer[GraphKernel] | None = None
        # Ops and variants take run-time values only.
        self._takes_constants = not _is_ours(function.function)
        self._calls = CallCache()
        self._by_keywords: dict[Keywords, GraphKernel] = {}
        self._token = new_token(self)

    def __repr__(self) -> str:
        return repr(self._tracer)

    def __call__(self, /, *arguments: Any, out: Any = None, **named: Any) -> Any:
        if named:
            return with_keywords(self, tuple(named)).run((*arguments, *named.values()), out)
        # As `run`, spelled out, since small calls feel it.
        calls = self._calls
        attempt = calls.attempt
        results = attempt(calls.recent, arguments, out)
        return self._dispatch(arguments, out) if results is None else results

    def run(self, arguments: tuple[Any, ...], out: Any) -> Any:
        calls = self._calls
        attempt = calls.attempt
        results = attempt(calls.recent, arguments, out)
        return self._dispatch(arguments, out) if results is None else results

    def _dispatch(self, arguments: tuple[Any, ...], out: Any) -> Any:
        if not self._takes_constants:
            return self._call(arguments, out)
        if not self._tracer.is_specialized and are_arrays(arguments):
            try:
                return self._call(arguments, out)
            except SpecializationError as error:
                if error.run is None or error.run.form is not self._form:
                    raise
        return specialized(self, arguments, GraphKernel.run, out)

    def _call(self, arguments: tuple[Any, ...], out: Any) -> Any:
        outs = None if out is None else tuple(out) if isinstance(out, tuple) else (out,)
        key: list[object] = [len(arguments), outs is None]
        values = arguments
        for place, value in enumerate((*arguments, *(outs or ()))):
            kind = type(value)
            if kind is np.ndarray:
                key.append((value.dtype, value.ndim, value.dtype.char))
            elif place >= len(arguments) or not (kind in _PYTHON_SCALARS or kind in NUMPY_SCALARS):
                return self._adapt(self, arguments, outs)
            elif kind is int and not -(2**63) <= value < 2**63:
                # Native code takes it as the NumPy scalar of its dtype.
                key.append(operand := scalar_operand(value))
                values = (*values[:place], operand.dtype.type(value), *values[place + 1 :])
            else:
                key.append(kind)
        is_plain = values is arguments
        if not (is_plain and self._calls.entries(tuple(key))):
            traced_function = traced_function_of(self, arguments)
            if traced_function.updates:
                return self._adapt(self, arguments, outs)
            if traced_function.steps_between:
                return call_in_steps(run_graph, traced_function, arguments, outs)
            traced_function.check_scalars(arguments)

        def prepare() -> Entry:
            return host_entry(traced_function_of(self, arguments), values, outs, is_plain)

        results = self._calls.call(tuple(key), values, outs, prepare, promotes=is_plain)
        if results is None:
            # Its guards hold in Python's integers, so a size has left those of native code.
            raise BadValueError(f"{self.__name__} would work on more than 2**63 elements or bytes.")
        return results

    # Dask's tasks hold such kernels.
    def __reduce__(self) -> tuple[Any, ...]:
        return restored_kernel, (save_tracer(self._tracer),)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self


def _is_ours(function: Callable[..., Any]) -> bool:
    """Whether it is one of Tilewise's ops as a kernel's function, or stands for a graph."""
    if isinstance(function, functools.partial):
        return str(getattr(function.func, "__module__", "")).startswith("tilewise.")
    return isinstance(function, GraphFunction)


def _variant(kernel: GraphKernel, form: CallForm) -> GraphKernel:
    variant = GraphKernel(kernel._tracer)
    variant._form = form
    if isinstance(form, Binding):
        variant._takes_constants = False
        sizes = (size for shape in form.shapes or () for size in shape)
        if not form.has_constants and all(size is None for size in sizes):
            variant._calls = kernel._calls  # So a small call finds its entry at once.
    return variant


def specialized(
    kernel: GraphKernel,
    arguments: Sequence[Any],
    action: Callable[[GraphKernel, tuple[Any, ...], Any], Any],
    out: Any = None,
) -> Any:
    """`action(the variant for these arguments, its run-time values, out)`."""
    if not kernel._takes_constants:
        return action(kernel, tuple(arguments), out)
    if kernel._specializer is None:
        assert not isinstance(kernel._form, Binding)
        make = functools.partial(_variant, kernel)
        kernel._specializer = Specializer(kernel._tracer, kernel._form, make)
    return kernel._specializer.run(arguments, action, out)


@functools.lru_cache(maxsize=256)
def kernel_of(traced_function: TracedFunction) -> GraphKernel:
    """The kernel of a graph, which takes that graph's types only."""
    made = GraphKernel(GraphFunction(traced_function), precision=traced_function.precision)
    made._tracer.traced_functions[(), traced_function.operands] = traced_function
    return made


def run_graph(traced_function: TracedFunction, arguments: Sequence[Any], out: Any) -> Any:
    return kernel_of(traced_function).run(tuple(arguments), out)


@functools.cache
def copier(returns_tuple: bool) -> GraphKernel:
    """It gives its arguments back, so with `out` it copies them."""
    return GraphKernel(lambda *values: values if returns_tuple else values[0])


# A worker that gets the same kernel with each task compiles it once.
@functools.lru_cache(maxsize=256)
def restored_kernel(text: str) -> GraphKernel:
    return GraphKernel(restore(text))


def traced_function_at(kernel: GraphKernel, operands: tuple[Operand, ...]) -> TracedFunction:
    return kernel._tracer.traced_function(kernel._form, operands)


def traced_function_of(kernel: GraphKernel, arguments: Sequence[Any]) -> TracedFunction:
    return traced_function_at(kernel, tuple(map(operand_of, arguments)))


def tracer_of(kernel: GraphKernel) -> Tracer:
    return kernel._tracer


def form_of(kernel: GraphKernel) -> CallForm:
    return kernel._form


def options_of(kernel: GraphKernel) -> Options:
    return kernel._tracer.options


def token_of(kernel: Any) -> str:
    return kernel._token  # type: ignore[no-any-return]


def kernel_by_token(token: str) -> Any:
    return _by_token[token]


def call_cache(kernel: GraphKernel) -> CallCache:
    return kernel._calls


def with_keywords(kernel: GraphKernel, keywords: Keywords) -> GraphKernel:
    """The kernel, with these keywords as its last positional arguments."""
    if keywords and keywords not in kernel._by_keywords:
        kernel._by_keywords[keywords] = _variant(kernel, keywords)
    return kernel._by_keywords[keywords] if keywords else kernel


def call_inside_kernel(
    kernel: GraphKernel, arguments: Sequence[Any], out: tuple[Any, ...] | None
) -> Any:
    """A call on traced values, which adds this kernel's graph to the caller's."""
    if out is not None:
        raise BadTypeError("out= can't be used inside a kernel. Return the value instead.")
    precision = options_of(kernel).precision
    if recorder := recorder_of(arguments):
        function = functools.partial(kernel._tracer.call, kernel._form)
        if not (options_of(kernel).inplace or _is_ours(kernel._tracer.function)):
            arguments = [fresh(it) if isinstance(it, Traced) else it for it in arguments]
        return recorder.call(function, arguments, precision)
    values = [as_traced(argument) for argument in arguments]
    traced_function = traced_function_of(kernel, values)
    results = inline(traced_function.graph, values, precision)
    if traced_function.updates:
        results = applied(traced_function.updates, results, values)
    return tuple(results) if traced_function.returns_tuple else results[0] if results else None
