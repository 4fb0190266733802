"""What recording asks about another library's arrays. `tilewise.interop` has the answers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tilewise.ir.dtypes import DType
from tilewise.runtime.graph_kernel import GraphKernel
from tilewise.runtime.recording.inference import Outcome, Role, view_outcome

if TYPE_CHECKING:
    from tilewise.frontends.python.membrane.script import Name, Script
    from tilewise.runtime.recording.operations import Operation, Typed


class Library:
    """The defaults suit arrays that NumPy can't compute on, and whose methods are NumPy's."""

    # Where libraries meet in one op, the result belongs to the one with the highest.
    priority = 0
    # Whether NumPy can take over. If so, only what `accepts` names is fused, or nothing is.
    is_on_host = False
    # Whether `+=` changes the array, and does not just make a new one.
    updates_in_place = True

    # Of what a kernel gives.
    result_class: type

    def typed(self, array: Any) -> Typed:
        raise NotImplementedError

    def key(self, array: Any) -> object:
        """What tells one kind of call from another. None if it has a size that is no number."""
        shape = tuple(array.shape)
        return (type(array), array.dtype, shape) if all(type(n) is int for n in shape) else None

    def guard(self, script: Script, name: Name | None, array: Any) -> None:
        script.guard_layout(name or array, type(array), array.dtype, array.shape)

    def dtype(self, dtype: DType) -> Any:
        """As an array of the library's has it."""
        return dtype

    def method(
        self, name: str, arguments: Sequence[Any], named: Mapping[str, Any]
    ) -> tuple[str, str | None]:
        """NumPy's method of the same meaning, and why its result may be used in arithmetic only."""
        return name, None

    def accepts(self, function: Any, operands: Sequence[tuple[Any, Typed]], result: Typed) -> bool:
        """Whether NumPy's meaning is the library's. Each operand comes with its `Library`."""
        return True

    def check(self, kernel: GraphKernel, inputs: Sequence[Any]) -> None:
        """Raise an error if the library might compute something else for these very arrays."""

    def runner(self, kernel: GraphKernel) -> Callable[[tuple[Any, ...], Any], Any]:
        return kernel.run

    def overlaps(self, first: Any, second: Any) -> bool:
        return first is second

    def view(self, array: Any, operation: Operation) -> Any:
        """A real view, or None if the library has none like it."""
        typed, pick = self.typed(array), operation.pick or 0
        outcome = view_outcome(operation._replace(pick=None), typed)
        if not isinstance(outcome, Outcome):
            return None
        if outcome.role is Role.SAME:
            return array
        if not outcome.offsets or outcome.results[pick].dtype != typed.dtype:
            return None
        return self.strided(array, outcome.results[pick], outcome.offsets[pick])

    def strided(self, array: Any, view: Typed, offset: int) -> Any:
        """As `view`, from a layout and an offset in bytes."""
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
