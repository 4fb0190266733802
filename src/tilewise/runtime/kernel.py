"""`kernel`: a Python function, traced once per signature and run as one fused pass.

The functions after the class are the only way in for the rest of Tilewise.
"""

import functools
import inspect
import warnings
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, overload

import numpy as np

from tilewise._errors import BadTypeError
from tilewise._files import AnyPath
from tilewise.ops.promotion import Operand
from tilewise.ops.registry import as_precision
from tilewise.ops.traced import as_traced, inline, recorder_of, scalar_operand
from tilewise.runtime.arguments import as_host_argument, frameworks, operand_of
from tilewise.runtime.cpu.call import prepare_call
from tilewise.runtime.pickling import restore, save_tracer
from tilewise.runtime.tracer import GraphFunction, Keywords, Tracer
from tilewise.schedule.signature import Signature

if TYPE_CHECKING:
    from tilewise.runtime.plan import Plan, Request
    from tilewise.targets.catalog import TargetLike

_MOST_PREPARED_CALLS = 256


class PreparedCalls(dict[Hashable, Callable[..., Any]]):
    """A kernel's calls, each made ready for one set of layouts."""

    def remember(self, key: Hashable, call: Callable[..., Any]) -> Callable[..., Any]:
        if len(self) >= _MOST_PREPARED_CALLS:
            self.clear()
        self[key] = call
        return call


class Kernel:
    """An element-wise function of arrays. Make one with `tilewise.kernel`."""

    def __init__(self, function: Callable[..., Any], *, precision: str | None = None) -> None:
        if not callable(function):
            raise BadTypeError(
                f"kernel takes a function, not {function!r}. Name options: precision=..."
            )
        functools.update_wrapper(self, function, updated=())
        self._tracer = Tracer(function, None if precision is None else as_precision(precision))
        self._keywords: Keywords = ()
        self._calls = PreparedCalls()
        self._by_keywords: dict[Keywords, Kernel] = {}

    def __repr__(self) -> str:
        return repr(self._tracer)

    def __call__(self, /, *arguments: Any, out: Any = None, **named: Any) -> Any:
        """Run on arrays and scalars. `out` is an array, or a tuple with one for each result."""
        if named:
            if isinstance(named.get("precision"), str):
                raise BadTypeError(
                    "A kernel's precision is chosen when it is made, not when it is called. "
                    f"Write tw.kernel(function, precision={named['precision']!r})."
                )
            return with_keywords(self, tuple(named))(*arguments, *named.values(), out=out)
        outs = None if out is None else tuple(out) if isinstance(out, tuple) else (out,)

        # Every small call pays for these lines, so they test exact types and build one key.
        key: list[object] = []
        for argument in arguments:
            kind = type(argument)
            if kind is np.ndarray:
                key.append((argument.dtype, argument.shape, argument.strides))
            elif kind is float or kind is bool:
                key.append(kind)
            elif kind is int:
                key.append(kind if -(2**63) <= argument < 2**63 else scalar_operand(argument))
            else:
                return frameworks.call(self, arguments, outs)
        if outs is not None:
            key.append(None)
            for array in outs:
                if type(array) is not np.ndarray:
                    return frameworks.call(self, arguments, outs)
                key.append((array.dtype, array.shape, array.strides))

        call = self._calls.get(tuple(key))
        if call is None:
            call = prepare_call(signature_of(self, arguments), arguments, outs)
            self._calls.remember(tuple(key), call)
        return call(arguments, outs)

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
        """The names are the function's own, where it has them."""
        from tilewise.runtime.plan import Request
        from tilewise.targets.catalog import load_target

        # No array is read or copied.
        values = [
            it if hasattr(it, "shape") and hasattr(it, "dtype") else as_host_argument(it)
            for it in arguments
        ]
        chip, signature = load_target(target), signature_of(self, values)
        function, count = self._tracer.function, len(signature.graph.outputs)
        spelled = inspect.getfullargspec(function).args if inspect.isfunction(function) else []
        names = [*spelled, *(f"input {place}" for place in range(len(spelled), len(values)))]
        outputs = ["out"] if count == 1 else [f"out{place}" for place in range(count)]
        return Request(signature, values, chip, names[: len(values)], outputs)

    def __reduce__(self) -> tuple[Any, ...]:
        return unpickle_kernel, (save_tracer(self._tracer),)

    # Like a function, a kernel is its own copy.
    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self


@overload
def kernel(function: Callable[..., Any], /, *, precision: str | None = None) -> Kernel: ...
@overload
def kernel(*, precision: str | None = None) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(function: Callable[..., Any] | None = None, /, *, precision: str | None = None) -> Any:
    """Compile a function of Tilewise's ops and Python's operators into one fused pass.

    `precision` is "fast", "high" (the default) or "exact".
    """
    if function is not None:
        return Kernel(function, precision=precision)
    if precision is not None:
        as_precision(precision)
    return functools.partial(Kernel, precision=precision)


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
    function, precision = restore(text)
    return Kernel(function, precision=precision)


def signature_at(kernel: Kernel, operands: tuple[Operand, ...]) -> Signature:
    return kernel._tracer.signature(kernel._keywords, operands)


def signature_of(kernel: Kernel, arguments: Sequence[Any]) -> Signature:
    return signature_at(kernel, tuple(map(operand_of, arguments)))


def prepared_calls(kernel: Kernel) -> PreparedCalls:
    return kernel._calls


def with_keywords(kernel: Kernel, keywords: Keywords) -> Kernel:
    """The kernel, with these keywords as its last positional arguments."""
    if keywords not in kernel._by_keywords:
        variant = Kernel(kernel._tracer.function)
        variant._tracer, variant._keywords = kernel._tracer, keywords
        kernel._by_keywords[keywords] = variant
    return kernel._by_keywords[keywords]


def call_inside_kernel(
    kernel: Kernel, arguments: Sequence[Any], out: tuple[Any, ...] | None
) -> Any:
    """A call on traced values, which adds this kernel's graph to the caller's."""
    if out is not None:
        raise BadTypeError("out= can't be used inside a kernel. Return the value instead.")
    tracer = kernel._tracer
    if recorder := recorder_of(arguments):
        function = functools.partial(tracer.call, kernel._keywords)
        return recorder.call(function, arguments, tracer.precision)
    values = [as_traced(argument) for argument in arguments]
    signature = signature_of(kernel, values)
    results = inline(signature.graph, values, tracer.precision)
    return tuple(results) if signature.returns_tuple else results[0]
