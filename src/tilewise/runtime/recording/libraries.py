"""What recording asks about another library's arrays. `tilewise.interop` has the answers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewise.ir.dtypes import DType, Shape
from tilewise.runtime.graph_kernel import GraphKernel
from tilewise.runtime.recording.inference.typed import Typed, lies_as

if TYPE_CHECKING:
    from tilewise.frontends.python.membrane.script import Name, Script

LONGEST_RULER = 2**48
_RULER = np.broadcast_to(False, LONGEST_RULER)


def ruler(length: int) -> Any:
    """An array that takes no memory. A kernel gets an index that varies as the length of one."""
    return _RULER[:length]


class Library:
    """The defaults suit arrays that NumPy can't compute on, and whose methods are NumPy's."""

    # Where libraries meet in one op, the result belongs to the one with the highest.
    priority = 0
    # Whether NumPy can take over. If so, only what `accepts` names is fused, or nothing is.
    is_on_host = False
    # Whether `+=` changes the array, and does not just make a new one.
    updates_in_place = True
    # How a script reads an array's strides, in elements. None: its sizes can't be symbols.
    strides_template: str | None = None

    # Of what a kernel gives.
    result_class: type

    def typed(self, array: Any) -> Typed:
        raise NotImplementedError

    def key(self, array: Any) -> object:
        """What tells one kind of call from another. None if it has a size that is no number."""
        shape = tuple(array.shape)
        return (type(array), array.dtype, shape) if all(type(n) is int for n in shape) else None

    def check_class(self, script: Script, array: Any) -> None:
        """Close the script if no call on such an array can be replayed."""

    def guard(self, script: Script, name: Name | None, array: Any) -> None:
        script.guard_layout(name or array, type(array), array.dtype, array.shape)

    def ruler(self, model: Any, length: int) -> Any:
        """For a kernel that is also given the model."""
        raise NotImplementedError

    def dtype(self, dtype: DType) -> Any:
        """As an array of the library's has it."""
        return dtype

    def method(
        self, name: str, arguments: Sequence[Any], named: Mapping[str, Any]
    ) -> tuple[str, str | None]:
        """NumPy's method of the same meaning, and why its result may be used in arithmetic only."""
        return name, None

    def check_index(self, parts: Sequence[Any]) -> None:
        """Refuse what NumPy reads otherwise, given the `outline` of an index."""

    def accepts(self, function: Any, operands: Sequence[tuple[Any, Typed]], result: Typed) -> bool:
        """Whether NumPy's meaning is the library's. Each operand comes with its `Library`."""
        return True

    def check(self, kernel: GraphKernel, inputs: Sequence[Any]) -> None:
        """Raise an error if the library might compute something else for these very arrays."""

    def runner(self, kernel: GraphKernel) -> Callable[[tuple[Any, ...], Any], Any]:
        return kernel.run

    def overlaps(self, first: Any, second: Any) -> bool:
        return first is second

    def view(self, array: Any, own: Shape, shape: Shape, strides: Shape, offset: int) -> Any:
        """A real view of an array whose strides are `own`, else None. All of these count bytes."""
        is_as_expected = lies_as(self.typed(array), own)
        return self.strided(array, shape, strides, offset) if is_as_expected else None

    def strided(self, array: Any, shape: Shape, strides: Shape, offset: int) -> Any:
        """None if the library has no such view."""
        return None

    def can_write(self, *arrays: Any) -> bool:
        """Whether a kernel that reads these may write to them through `out`."""
        return False

    def copy(self, array: Any) -> Any:
        return array.copy()

    def store(self, target: Any, value: Any) -> None:
        target[...] = value


class _Installed:
    # None for NumPy's own arrays, and for whatever no kernel computes on.
    library_of: Callable[[type], Library | None]
    # pandas's and xarray's arguments as NumPy arrays.
    without_labels: Callable[[tuple[Any, ...]], tuple[Any, ...]]


installed = _Installed()
