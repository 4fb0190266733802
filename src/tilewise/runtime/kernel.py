"""`kernel`: a Python function, traced once per signature and run as one fused pass."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, overload

from tilewise._files import AnyPath
from tilewise.frameworks.dispatch import adapter_for, call_when_compiling
from tilewise.ops.registry import as_precision
from tilewise.runtime.host_kernel import HostKernel
from tilewise.runtime.pickling import restore_kernel, save_kernel
from tilewise.runtime.torch_hints import replace_when_compiling

if TYPE_CHECKING:
    from tilewise.runtime.plan import Plan
    from tilewise.targets.catalog import TargetLike


class Kernel(HostKernel):
    """An element-wise function of arrays. Make one with `tilewise.kernel`."""

    def _call_with_other_kinds(self, arguments: Sequence[Any], out: tuple[Any, ...] | None) -> Any:
        if out is None and len(arguments) == 1:  # Spelled out, since small calls feel it.
            return adapter_for(arguments[0].__class__)(self, arguments, out)
        return adapter_for(*map(type, (*arguments, *(out or ()))))(self, arguments, out)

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
        from tilewise.export.naming import python_naming
        from tilewise.runtime.planning import plan_kernel, plannable
        from tilewise.targets.catalog import load_target

        values = [plannable(argument) for argument in arguments]
        naming = python_naming(self, values)
        return plan_kernel(
            self,
            values,
            load_target(target),
            input_names=naming.arguments,
            output_names=naming.outputs,
            tile=tile,
            memory=memory,
            memory_level=memory_level,
        )

    def source(self, /, *arguments: Any, target: "TargetLike" = "cpu") -> str:
        """The code for a call: assembly for cpu and aarch64, PTX for cuda, PyPTO for ascend-*."""
        from tilewise.export.source import kernel_source
        from tilewise.runtime.planning import plannable
        from tilewise.targets.catalog import load_target

        return kernel_source(self, list(map(plannable, arguments)), load_target(target))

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
        from tilewise.export.files import export_kernel
        from tilewise.targets.catalog import load_target

        return export_kernel(self, arguments, load_target(target), directory, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return unpickle_kernel, (save_kernel(self),)

    # Like a function, a kernel is its own copy.
    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self


replace_when_compiling(Kernel.__call__, call_when_compiling)


def unpickle_kernel(text: str) -> Any:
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
