"""`kernel`: a Python function, traced once per signature and run as one fused pass.

The functions after the class are the only way in for the rest of Tilewise.
"""

import functools
import inspect
import itertools
import typing
import warnings
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from types import MethodType
from typing import TYPE_CHECKING, Any, Concatenate, Generic, Self, overload

import numpy as np

from tilewise._errors import BadTypeError, UnsupportedError
from tilewise._files import AnyPath
from tilewise.ops.needs import NeedError
from tilewise.ops.promotion import Operand
from tilewise.ops.registry import Precision, as_precision
from tilewise.ops.traced import Traced, as_traced, fresh, inline, recorder_of, scalar_operand
from tilewise.runtime.arguments import as_example, frameworks, operand_of
from tilewise.runtime.cpu.call import prepare_call
from tilewise.runtime.cpu.shortcuts import HostCall
from tilewise.runtime.pickling import is_method, restore, save_tracer
from tilewise.runtime.prepared import PreparedCalls
from tilewise.runtime.specializing import Specializer
from tilewise.runtime.tracer import Form, GraphFunction, Keywords, Options, Tracer
from tilewise.schedule.signature import Signature
from tilewise.tracing.bindings import Binding
from tilewise.tracing.constants import NUMPY_SCALARS, are_arrays, declare_object
from tilewise.tracing.updates import applied

if TYPE_CHECKING:
    from typing_extensions import ParamSpec, TypeVar

    from tilewise.runtime.plan import Plan, Request
    from tilewise.targets.catalog import TargetLike

    # With defaults, a bare `tw.Kernel` is a whole annotation. Only type checkers need them.
    _Parameters = ParamSpec("_Parameters", default=...)
    _Result = TypeVar("_Result", default=Any)
    _Rest = ParamSpec("_Rest")
else:
    _Parameters, _Result = typing.ParamSpec("_Parameters"), typing.TypeVar("_Result")

_numbers = itertools.count()
_by_token: "weakref.WeakValueDictionary[str, Kernel]" = weakref.WeakValueDictionary()


class Kernel(Generic[_Parameters, _Result]):
    """A compiled function of arrays. Make one with `tilewise.kernel`."""

    def __init__(
        self,
        function: Callable[_Parameters, _Result],
        *,
        precision: str | None = None,
        inplace: bool = False,
        labels: bool = False,
    ) -> None:
        if not callable(function):
            raise BadTypeError(
                f"kernel takes a function, not {function!r}. Name options: precision=..."
            )
        functools.update_wrapper(self, function, updated=())
        self._tracer = Tracer(function, _options(precision, inplace, labels))
        self._adapt = frameworks.call_with_options if inplace or labels else frameworks.call
        self._form: Form = ()
        self._specializer: Specializer[Kernel] | None = None
        # Ops and variants take run-time values only.
        self._takes_constants = not _is_ours(function)
        self._calls = PreparedCalls()
        self._by_keywords: dict[Keywords, Kernel] = {}
        self._token = f"kernel {next(_numbers)}"
        _by_token[self._token] = self

    def __repr__(self) -> str:
        return repr(self._tracer)

    @overload
    def __call__(self, /, *arguments: _Parameters.args, **named: _Parameters.kwargs) -> _Result: ...
    @overload
    def __call__(self, /, *arguments: Any, out: Any, **named: Any) -> Any: ...
    def __call__(self, /, *arguments: Any, out: Any = None, **named: Any) -> Any:
        """Run on arrays and scalars. `out` is an array, or a tuple with one for each result."""
        if named:
            if "precision" in named:
                self._refuse_precision(named["precision"])
            variant = self._by_keywords.get(tuple(named)) or with_keywords(self, tuple(named))
            return variant._run((*arguments, *named.values()), out)
        # As `_run`, spelled out, since small calls feel it.
        calls = self._calls
        attempt = calls.attempt
        results = attempt(calls.shortcuts, arguments, out)
        return self._dispatch(arguments, out) if results is None else results

    def _refuse_precision(self, value: Any) -> None:
        code = getattr(inspect.unwrap(self._tracer.function), "__code__", None)
        is_own = self._takes_constants and code and "precision" in code.co_varnames
        if isinstance(value, str) and not is_own:
            raise BadTypeError(
                "A kernel's precision is chosen when it is made, not when it is called. "
                f"Write tw.kernel(function, precision={value!r})."
            )

    def _run(self, arguments: tuple[Any, ...], out: Any) -> Any:
        calls = self._calls
        results = calls.attempt(calls.shortcuts, arguments, out)
        return self._dispatch(arguments, out) if results is None else results

    def _dispatch(self, arguments: tuple[Any, ...], out: Any) -> Any:
        if not self._takes_constants:
            return self._call(arguments, out)
        if not self._tracer.has_needs and are_arrays(arguments):
            try:
                return self._call(arguments, out)
            except NeedError as error:
                if error.run is None or error.run.form is not self._form:
                    raise
        return (self._specializer or self._specialize()).run(arguments, Kernel._run, out)

    def _specialize(self) -> Specializer["Kernel"]:
        assert not isinstance(self._form, Binding)
        self._specializer = Specializer(self._tracer, self._form, functools.partial(_variant, self))
        return self._specializer

    def _call(self, arguments: tuple[Any, ...], out: Any) -> Any:
        outs = None if out is None else tuple(out) if isinstance(out, tuple) else (out,)
        key: list[object] = []
        for argument in arguments:
            kind = type(argument)
            if kind is np.ndarray:
                key.append((argument.dtype, argument.shape, argument.strides))
            elif kind is float or kind is bool or kind in NUMPY_SCALARS:
                key.append(kind)
            elif kind is int:
                key.append(kind if -(2**63) <= argument < 2**63 else scalar_operand(argument))
            else:
                return self._adapt(self, arguments, outs)
        if outs is not None:
            key.append(None)
            for array in outs:
                if type(array) is not np.ndarray:
                    return self._adapt(self, arguments, outs)
                key.append((array.dtype, array.shape, array.strides))

        calls = self._calls
        prepared = calls.get(tuple(key))
        if prepared is None:
            signature = signature_of(self, arguments)
            if signature.updates:
                return self._adapt(self, arguments, outs)
            prepared = calls.remember(
                tuple(key), HostCall(prepare_call(signature, arguments, outs))
            )
        elif shortcut := prepared.shortcut(arguments, out):
            calls.promote(shortcut)
        return prepared.run(arguments, outs)

    def plan(
        self,
        /,
        *arguments: Any,
        target: "TargetLike",
        tile: Sequence[int] | None = None,
        memory: int | None = None,
        memory_level: int | None = None,
    ) -> "Plan":
        """Tile a call for a chip's on-chip memory. Only the arguments' dtypes and shapes count.

        The defaults are the best tile that fits, the chip's own memory in bytes, and the highest
        memory level (0, 1 or 2) that leaves a good tile.
        """
        from tilewise.runtime.plan import make_plan

        return make_plan(self._request(arguments, target), tile, memory, memory_level)

    def source(self, /, *arguments: Any, target: "TargetLike" = "cpu") -> str:
        """The code for a call: assembly for cpu and aarch64, PTX for cuda, PyPTO for ascend-*."""
        from tilewise.runtime.exporting import source_text

        return source_text(self._request(arguments, target), getattr(self, "__name__", "kernel"))

    def export(
        self,
        /,
        *arguments: Any,
        target: "TargetLike" = "cpu",
        directory: AnyPath,
        name: str | None = None,
    ) -> tuple[Path, ...]:
        """Write NAME.o and NAME.h for cpu and aarch64, or NAME.py for ascend-*. Returns the paths.

        The arguments are examples, which give the dtypes and show what is broadcast.
        """
        from tilewise.export.c_names import function_name
        from tilewise.runtime.exporting import export_files

        name = function_name(getattr(self, "__name__", "kernel"), name)
        exported = export_files(self._request(arguments, target), directory, name)
        for warning in exported.warnings:
            warnings.warn(warning, stacklevel=2)
        return exported.files

    def _request(self, arguments: Sequence[Any], target: "TargetLike") -> "Request":
        from tilewise.runtime.plan import Request
        from tilewise.targets.catalog import load_target

        chip, names = load_target(target), self._tracer.argument_names((), len(arguments))

        def request(kernel: Kernel, given: Sequence[Any], _: None) -> Request:
            values = list(map(as_example, given))
            signature, form = signature_of(kernel, values), kernel._form
            if signature.updates:
                raise UnsupportedError(
                    f"{self!r} updates its arguments in place, which only a call can do. To plan "
                    "or export it, return the new values, and drop inplace=True."
                )
            count = len(signature.graph.outputs)
            outputs = ["out"] if count == 1 else [f"out{place}" for place in range(count)]
            inputs = form.leaf_names(names) if isinstance(form, Binding) else names
            return Request(signature, values, chip, inputs, outputs)

        if not self._takes_constants:
            return request(self, arguments, None)
        made: Request = (self._specializer or self._specialize()).run(arguments, request, None)
        return made

    if TYPE_CHECKING:  # See `_Method`.

        @overload
        def __get__(self, instance: None, owner: type, /) -> Self: ...
        @overload
        def __get__(
            self: "Kernel[Concatenate[Any, _Rest], _Result]", instance: object, owner: type, /
        ) -> "Kernel[_Rest, _Result]": ...
        def __get__(self, instance: object, owner: type, /) -> Any: ...

    def __reduce__(self) -> tuple[Any, ...]:
        return unpickle_kernel, (save_tracer(self._tracer),)

    # Like a function, a kernel is its own copy.
    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self


class _Method(Kernel[_Parameters, _Result]):
    """A kernel whose first parameter is `self` or `cls`. No other is bound to an instance."""

    def __get__(self, instance: object, owner: type | None = None, /) -> Any:
        if instance is None:
            return self
        declare_object(instance)
        return MethodType(self, instance)


def _is_ours(function: Callable[..., Any]) -> bool:
    """Whether it is one of Tilewise's ops as a kernel's function, or stands for a graph."""
    if isinstance(function, functools.partial):
        return str(getattr(function.func, "__module__", "")).startswith("tilewise.")
    return isinstance(function, GraphFunction)


def _variant(kernel: Kernel, form: Form) -> Kernel:
    tracer = kernel._tracer
    variant = Kernel(tracer.function, **tracer.options._asdict())
    variant._tracer, variant._form = tracer, form
    if isinstance(form, Binding):
        variant._takes_constants = False
        if not form.has_constants:
            variant._calls = kernel._calls  # So a small call finds its shortcut at once.
    return variant


def _options(precision: str | None, inplace: bool, labels: bool) -> Options:
    for name, value in {"inplace": inplace, "labels": labels}.items():
        if not isinstance(value, bool | np.bool_):
            raise BadTypeError(f"{name}= takes True or False, not {value!r}.")
    chosen = None if precision is None else as_precision(precision)
    return Options(chosen, bool(inplace), bool(labels))


@overload
def kernel(
    function: Callable[_Parameters, _Result],
    /,
    *,
    precision: Precision | None = None,
    inplace: bool = False,
    labels: bool = False,
) -> Kernel[_Parameters, _Result]: ...
@overload
def kernel(
    *, precision: Precision | None = None, inplace: bool = False, labels: bool = False
) -> Callable[[Callable[_Parameters, _Result]], Kernel[_Parameters, _Result]]: ...
def kernel(
    function: Callable[..., Any] | None = None,
    /,
    *,
    precision: Precision | None = None,
    inplace: bool = False,
    labels: bool = False,
) -> Any:
    """Compile a function of NumPy's, SciPy's and Tilewise's functions into fused passes.

    `precision` is "fast", "high" (the default) or "exact". With `inplace`, `p -= ...` and
    `p[...] = ...` write to the argument. With `labels`, pandas and xarray arguments are aligned,
    and the results labelled.
    """
    options = _options(precision, inplace, labels)._asdict()

    def make(function: Callable[..., Any]) -> Kernel:
        return (_Method if is_method(function) else Kernel)(function, **options)

    return make if function is None else make(function)


@functools.lru_cache(maxsize=256)
def kernel_of(signature: Signature) -> Kernel:
    """The kernel of a graph, which takes that graph's types only."""
    made = Kernel(GraphFunction(signature), precision=signature.precision)
    made._tracer.signatures[(), signature.operands] = signature
    return made


# A worker that gets the same kernel with each task compiles it once.
@functools.lru_cache(maxsize=256)
def unpickle_kernel(text: str) -> Kernel:
    """Pickles hold this function's name and module, so neither may ever change."""
    tracer = restore(text)
    made = (_Method if is_method(tracer.function) else Kernel)(
        tracer.function, **tracer.options._asdict()
    )
    made._tracer = tracer
    return made


def signature_at(kernel: Kernel, operands: tuple[Operand, ...]) -> Signature:
    return kernel._tracer.signature(kernel._form, operands)


def signature_of(kernel: Kernel, arguments: Sequence[Any]) -> Signature:
    return signature_at(kernel, tuple(map(operand_of, arguments)))


def options_of(kernel: Kernel) -> Options:
    return kernel._tracer.options


def token_of(kernel: Kernel) -> str:
    """Text that stands for this one kernel, where only plain data can go."""
    return kernel._token


def kernel_by_token(token: str) -> Kernel:
    return _by_token[token]


def prepared_calls(kernel: Kernel) -> PreparedCalls:
    return kernel._calls


def with_keywords(kernel: Kernel, keywords: Keywords) -> Kernel:
    """The kernel, with these keywords as its last positional arguments."""
    if keywords not in kernel._by_keywords:
        kernel._by_keywords[keywords] = _variant(kernel, keywords)
    return kernel._by_keywords[keywords]


def call_inside_kernel(
    kernel: Kernel, arguments: Sequence[Any], out: tuple[Any, ...] | None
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
    signature = signature_of(kernel, values)
    results = inline(signature.graph, values, precision)
    if signature.updates:
        results = applied(signature.updates, results, values)
    return tuple(results) if signature.returns_tuple else results[0] if results else None
