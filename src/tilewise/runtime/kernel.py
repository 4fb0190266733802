"""`kernel`: a Python function, traced once per signature and run as one fused pass."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self, overload

from tilewise.ops.registry import as_precision
from tilewise.runtime.dispatch import adapter_for
from tilewise.runtime.host_kernel import HostKernel
from tilewise.runtime.pickling import restore_kernel, save_kernel


class Kernel(HostKernel):
    """An element-wise function of arrays. Make one with `tilewise.kernel`."""

    def _call_with_other_kinds(self, arguments: Sequence[Any], out: tuple[Any, ...] | None) -> Any:
        values = arguments if out is None else (*arguments, *out)
        return adapter_for(tuple(map(type, values)))(self, arguments, out)

    def __reduce__(self) -> tuple[Any, ...]:
        return unpickle_kernel, (save_kernel(self),)

    # Like a function, a kernel is its own copy.
    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self


def unpickle_kernel(text: str) -> Kernel:
    """Pickles hold this function's name and module, so neither may ever change."""
    return restore_kernel(Kernel, text)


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
