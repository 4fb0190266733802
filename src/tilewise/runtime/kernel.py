"""`kernel`: a Python function that gives what it always gave, with its array math fused."""

import functools
import typing
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from types import MethodType
from typing import TYPE_CHECKING, Any, Concatenate, Generic, Self, overload

import numpy as np

from tilewise._errors import BadTypeError
from tilewise._files import AnyPath
from tilewise._forking import imported
from tilewise.frontends.python.constants import declare_object
from tilewise.frontends.python.forwarding import as_function
from tilewise.frontends.python.signatures import takes_keyword
from tilewise.frontends.python.tracer import Keywords, Options
from tilewise.frontends.python.wrapper import MISS, Wrapper
from tilewise.ir.lazy import lazy
from tilewise.ops.registry import Precision, as_precision
from tilewise.runtime.graph_kernel import GraphKernel, new_token, restored_kernel, tracer_of
from tilewise.serialize.writer import is_method

if TYPE_CHECKING:
    from typing_extensions import ParamSpec, TypeVar

    from tilewise.frontends.python.symbolic import Tracing
    from tilewise.runtime.plan import Plan
    from tilewise.runtime.sources import Source
    from tilewise.targets.catalog import TargetLike

    # With defaults, a bare `tw.Kernel` is a whole annotation. Only type checkers need them.
    _Parameters = ParamSpec("_Parameters", default=...)
    _Result = TypeVar("_Result", default=Any)
    _Rest = ParamSpec("_Rest")
else:
    _Parameters, _Result = typing.ParamSpec("_Parameters"), typing.TypeVar("_Result")


class _NotGiven:
    def __repr__(self) -> str:
        return "None"


# It differs from None only for a function that has an `out` of its own.
_NOT_GIVEN: Any = _NotGiven()


class Kernel(Wrapper, Generic[_Parameters, _Result]):
    """A compiled function of arrays. Make one with `tilewise.kernel`."""

    def __init__(
        self,
        function: Callable[_Parameters, _Result],
        *,
        precision: str | None = None,
        inplace: bool = True,
        labels: bool = True,
        strict: bool = False,
    ) -> None:
        if not callable(function):
            raise BadTypeError(
                f"kernel takes a function, not {function!r}. Name options: precision=..."
            )
        functools.update_wrapper(self, function, updated=())
        # Programs that call ops alone don't pay for this import.
        sources = imported("tilewise.runtime.sources")
        self._source: Source = sources.source_of(
            function, _options(precision, inplace, labels, strict)
        )
        self._function = function
        self._owns_out, self._inlined = self._source.owns_out, self._source.inlined()
        self._caller = self._source.caller(())
        self._callers: dict[Keywords, Any] = {}
        self._token = new_token(self)

    def __repr__(self) -> str:
        return self._source.title

    @overload
    def __call__(self, /, *arguments: _Parameters.args, **named: _Parameters.kwargs) -> _Result: ...
    @overload
    def __call__(self, /, *arguments: Any, out: Any, **named: Any) -> Any: ...
    def __call__(self, /, *arguments: Any, out: Any = _NOT_GIVEN, **named: Any) -> Any:
        """As the function. `out` is an array, or a tuple with one for each result."""
        if out is _NOT_GIVEN:
            out = None
        elif self._owns_out:
            named["out"], out = out, None
        caller = self._caller
        if named:
            caller = self._callers.get(tuple(named)) or self._new_caller(named)
            arguments = (*arguments, *named.values())
        if entries := caller.entries:
            attempt = caller.attempt
            results = attempt(entries, arguments, out)
            if results is not None:
                return results
        latest = caller.latest
        results = latest(arguments, out)
        return caller.call(arguments, out) if results is MISS else results

    def _new_caller(self, named: dict[str, Any]) -> Any:
        names_precision = isinstance(named.get("precision"), str)
        if names_precision and not takes_keyword(self._function, "precision"):
            raise BadTypeError(
                "A kernel's precision is chosen when it is made, not when it is called. "
                f"Write tw.kernel(function, precision={named['precision']!r})."
            )
        return self._callers.setdefault(tuple(named), self._source.caller(tuple(named)))

    def explain(self, /, *arguments: Any, **named: Any) -> str:
        """What such a call fuses, what it leaves to NumPy, and whether the function runs again.

        The function runs once for that, on copies of the arguments. Its other effects do happen.
        """
        if not self._owns_out:
            named.pop("out", None)
        return self._source.explain(tuple(named), (*arguments, *named.values()))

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

        return make_plan(self._source.request(arguments, target), tile, memory, memory_level)

    def source(
        self, /, *arguments: Any, target: "TargetLike" = "cpu", language: str | None = None
    ) -> str:
        """The code for a call: assembly for cpu and aarch64, PTX for cuda, Triton for triton.

        For ascend-*, `language` is "pypto", which is the default, or "triton".
        """
        from tilewise.runtime.exporting import source_text

        request = self._source.request(arguments, target)
        return source_text(request, getattr(self, "__name__", "kernel"), language)

    def export(
        self,
        /,
        *arguments: Any,
        target: "TargetLike" = "cpu",
        directory: AnyPath,
        name: str | None = None,
        language: str | None = None,
    ) -> tuple[Path, ...]:
        """Write NAME.o and NAME.h for cpu and aarch64, or NAME.py for triton and ascend-*.

        Returns the paths. The arguments are examples, which give the dtypes and show what is
        broadcast. `language` is as for `source`.
        """
        from tilewise.codegen.c.names import function_name
        from tilewise.runtime.exporting import export_files

        name = function_name(getattr(self, "__name__", "kernel"), name)
        exported = export_files(
            self._source.request(arguments, target), directory, name, language=language
        )
        for warning in exported.warnings:
            warnings.warn(warning, stacklevel=2)
        return exported.files

    if TYPE_CHECKING:  # See `_Method`.

        @overload
        def __get__(self, instance: None, owner: type, /) -> Self: ...
        @overload
        def __get__(
            self: "Kernel[Concatenate[Any, _Rest], _Result]", instance: object, owner: type, /
        ) -> "Kernel[_Rest, _Result]": ...
        def __get__(self, instance: object, owner: type, /) -> Any: ...

    def __reduce__(self) -> tuple[Any, ...]:
        return unpickle_kernel, (self._source.saved(),)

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
        return MethodType(self._unbound, instance)

    @lazy
    def _unbound(self) -> Callable[..., Any]:
        """torch.compile fails on a module unless a real function is behind its `forward`."""
        return as_function(self) if getattr(self, "__name__", "") == "forward" else self


def _options(precision: str | None, inplace: bool, labels: bool, strict: bool) -> Options:
    for name, value in {"inplace": inplace, "labels": labels, "strict": strict}.items():
        if not isinstance(value, bool | np.bool_):
            raise BadTypeError(f"{name}= takes True or False, not {value!r}.")
    chosen = None if precision is None else as_precision(precision)
    return Options(chosen, bool(inplace), bool(labels), bool(strict))


@overload
def kernel(
    function: Callable[_Parameters, _Result],
    /,
    *,
    precision: Precision | None = None,
    inplace: bool = True,
    labels: bool = True,
    strict: bool = False,
) -> Kernel[_Parameters, _Result]: ...
@overload
def kernel(
    *,
    precision: Precision | None = None,
    inplace: bool = True,
    labels: bool = True,
    strict: bool = False,
) -> Callable[[Callable[_Parameters, _Result]], Kernel[_Parameters, _Result]]: ...
def kernel(
    function: Callable[..., Any] | None = None,
    /,
    *,
    precision: Precision | None = None,
    inplace: bool = True,
    labels: bool = True,
    strict: bool = False,
) -> Any:
    """Fuse the array math of a function. The kernel gives what the function gives, at every call.

    `precision` is "fast", "high" (the default) or "exact". With `inplace=False` the function works
    on copies of its arguments. With `labels=False`, pandas and xarray arguments are taken as NumPy
    arrays. With `strict=True`, whatever would run in NumPy is an error.
    """
    options = _options(precision, inplace, labels, strict)._asdict()

    def make(function: Callable[..., Any]) -> Kernel:
        return (_Method if is_method(function) else Kernel)(function, **options)

    return make if function is None else make(function)


@functools.lru_cache(maxsize=256)
def unpickle_kernel(text: str) -> Kernel:
    """Pickles hold this function's name and module, so neither may ever change."""
    saved = restored_kernel(text)
    return (_Method if is_method(tracer_of(saved).function) else Kernel)(saved)


def graph_of(kernel: Kernel, tracing: "Tracing | None" = None) -> GraphKernel:
    """The kernel as one graph, with what its function captures as it is now."""
    return kernel._source.graph(tracing)
