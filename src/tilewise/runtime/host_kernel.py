"""The part of a kernel that traces its function, and runs it on NumPy arrays and Python scalars."""

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self

import numpy as np

from tilewise._errors import BadTypeError
from tilewise.ops.promotion import Operand
from tilewise.ops.registry import DEFAULT_PRECISION, as_precision
from tilewise.ops.traced import scalar_operand
from tilewise.runtime.arguments import operand_of
from tilewise.runtime.cpu.call import HostCall
from tilewise.runtime.signature import Signature
from tilewise.tracing.trace import trace

_MOST_PREPARED_CALLS = 256


class HostKernel:
    """What the adapters for other kinds of array build on. `Kernel` adds those adapters."""

    def __init__(self, function: Callable[..., Any], *, precision: str | None = None) -> None:
        if not callable(function):
            raise BadTypeError(
                f"kernel takes a function, not {function!r}. Name options: precision=..."
            )
        functools.update_wrapper(self, function, updated=())
        self._function = function
        # None: the default, or inside another kernel that kernel's.
        self._precision = None if precision is None else as_precision(precision)
        self._signatures: dict[tuple[Operand, ...], Signature] = {}
        self._calls: dict[Hashable, Callable[..., Any]] = {}
        self._by_keywords: dict[tuple[str, ...], Self] = {}

    def __repr__(self) -> str:
        return f"<tilewise kernel {getattr(self, '__name__', self._function)}>"

    def __call__(self, /, *arguments: Any, out: Any = None, **named: Any) -> Any:
        """Run on arrays and scalars. `out` is an array, or a tuple with one for each result."""
        if named:
            if isinstance(named.get("precision"), str):
                raise BadTypeError(
                    "A kernel's precision is chosen when it is made, not when it is called. "
                    f"Write tw.kernel(function, precision={named['precision']!r})."
                )
            return self._taking(tuple(named))(*arguments, *named.values(), out=out)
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
                return self._call_with_other_kinds(arguments, outs)
        if outs is not None:
            key.append(None)
            for array in outs:
                if type(array) is not np.ndarray:
                    return self._call_with_other_kinds(arguments, outs)
                key.append((array.dtype, array.shape, array.strides))

        call = self._calls.get(tuple(key))
        if call is None:
            call = (
                HostCall(self._signature_for(arguments), arguments, outs).compile().quickest_form()
            )
            self._remember(key, call)
        return call(arguments, outs)

    def _remember(self, key: list[Hashable], call: Callable[..., Any]) -> Callable[..., Any]:
        if len(self._calls) >= _MOST_PREPARED_CALLS:
            self._calls.clear()
        self._calls[tuple(key)] = call
        return call

    def _call_with_other_kinds(self, arguments: Sequence[Any], out: tuple[Any, ...] | None) -> Any:
        raise NotImplementedError("An adapter must pass plain NumPy arrays and Python scalars.")

    def _signature_for(self, arguments: Sequence[Any]) -> Signature:
        return self._signature(tuple(map(operand_of, arguments)))

    def _signature(self, operands: tuple[Operand, ...]) -> Signature:
        if operands not in self._signatures:
            graph, returns_tuple = trace(self._call_function, operands)
            precision = self._precision or DEFAULT_PRECISION
            self._signatures[operands] = Signature(operands, graph, returns_tuple, precision)
        return self._signatures[operands]

    def _call_function(self, /, *values: Any, **named: Any) -> Any:
        if inspect.isfunction(self._function):
            try:
                inspect.signature(self._function, follow_wrapped=False).bind(*values, **named)
            except TypeError as error:
                raise BadTypeError(f"Wrong arguments for {self!r}: {error}.") from None
        return self._function(*values, **named)

    def _taking(self, names: tuple[str, ...]) -> Self:
        """This kernel, with these keywords as its last positional arguments."""

        def positional(*values: Any) -> Any:
            named = dict(zip(names, values[-len(names) :], strict=True))
            return self._call_function(*values[: -len(names)], **named)

        if names not in self._by_keywords:
            self._by_keywords[names] = type(self)(positional, precision=self._precision)
        return self._by_keywords[names]
