"""The arrays of one recorded run, computed or not, and the handles that proxies have on them."""

import itertools
import operator
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tilewise.frontends.python.membrane.proxies import Proxy
from tilewise.frontends.python.membrane.script import Name
from tilewise.ir.symbols import Size
from tilewise.runtime.recording.inference.operations import Operation
from tilewise.runtime.recording.inference.outcomes import Weight
from tilewise.runtime.recording.inference.typed import NUMBER_TYPES, Typed, fitted, typed_of
from tilewise.runtime.recording.libraries import Library

if TYPE_CHECKING:
    from tilewise.runtime.recording.recorder import Recorder

# Stands for the length of `x[mask]`. It is a prime, and too large to be met by chance.
UNKNOWN_SIZE = 2**31 - 1

_count = itertools.count()
_NO_WEIGHT = Weight()


class Value:
    """An array or a number. It is *pending* until it has an `array`, and from then on a *leaf*."""

    __slots__ = (
        *("array", "has_leaves", "is_data", "is_fixed", "library", "mask", "name", "operands"),
        *("operation", "order", "root", "source", "typed", "update", "was_computed", "weight"),
        "__weakref__",
    )

    def __init__(
        self,
        typed: Typed,
        array: Any = None,
        name: Name | None = None,
        library: Library | None = None,
        is_data: bool = False,
    ) -> None:
        self.typed, self.array, self.name, self.library = typed, array, name, library
        # Whether it comes from the arrays that the kernel is there to work on.
        self.is_data = is_data
        self.has_leaves = typed.kind not in NUMBER_TYPES and typed.kind is not Size
        # Whether a number is to be compiled in, until it is seen to change.
        self.is_fixed = False
        self.operation: Operation | None = None
        self.operands: tuple[Value, ...] = ()
        self.weight = _NO_WEIGHT
        self.order = next(_count)
        # For `x[mask]`, and for what is computed from it element by element.
        self.mask: Value | None = None
        # The leaf that this one is a view of, if any, or FRESH.
        self.root: Any = None
        # For a real view: the operation that took it, and that one's operands.
        self.source: tuple[Operation, tuple[Value, ...]] | None = None
        # What a leaf is to hold, once it has been written to.
        self.update: Value | None = None
        # Whether it has been a step of a kernel that did not store it.
        self.was_computed = False

    @property
    def operand(self) -> Any:
        """What stands for a leaf in a line of the script."""
        return self.name or self.array

    def become_leaf(self, array: Any, name: Name | None) -> None:
        self.array, self.name, self.root, self.has_leaves = array, name, FRESH, True
        self.operation, self.operands, self.mask = None, (), None
        self.typed = fitted(self.typed, (self.library.typed if self.library else typed_of)(array))


# The root of arrays that this run has made, and that nothing else can have seen.
FRESH = object()


def pending(
    operation: Operation, operands: tuple[Value, ...], typed: Typed, weight: Weight
) -> Value:
    value = Value(typed)
    value.operation, value.operands, value.weight = operation, operands, weight
    value.has_leaves = False
    for operand in operands:
        value.is_data |= operand.is_data
        value.has_leaves |= operand.has_leaves
        if library := operand.library:
            is_higher = value.library is None or library.priority > value.library.priority
            value.library = library if is_higher else value.library
    if value.library and typed.kind is not np.ndarray:
        value.typed = typed._replace(kind=np.ndarray)
    return value


def number_value(inner: Any) -> Value:
    """Of a Python number, or of its proxy. One that no argument has a part in is likely to stay."""
    if type(inner) is not Proxy:
        value = Value(NUMBER_TYPES[type(inner)], inner)
        value.is_fixed = True
        return value
    handle = inner._tw
    if handle.node is None:
        handle.node = Value(NUMBER_TYPES[type(handle.value)], handle.value, handle.name)
        handle.node.is_fixed = not (handle.name and handle.name.varies)
    return handle.node  # type: ignore[no-any-return]


def is_sure_arithmetic(function: Any, operands: Sequence[Any]) -> bool:
    """Whether, on floats and on integers of 64 bits, it raises no error."""
    if function is operator.truediv:
        return type(operands[1]) in (int, float) and operands[1] != 0
    return any(function is one for one in (operator.add, operator.sub, operator.mul, operator.neg))


def note_arithmetic(result: Any, function: Any, operands: Sequence[Any]) -> None:
    """A float that Python has computed remembers how, so that a kernel can do the same."""
    is_float = [type(one) is Proxy and type(one._tw.value) is float for one in (result, *operands)]
    is_written = [type(one) is float or (type(one) is int and abs(one) < 2**53) for one in operands]
    is_simple = is_float[0] and all(map(operator.or_, is_float[1:], is_written))
    if is_simple and is_sure_arithmetic(function, operands):
        value = number_value(result)
        value.operation, value.operands = Operation(function), tuple(map(number_value, operands))


class ViewStep(NamedTuple):
    operation: Operation
    # The operands after the array.
    sizes: tuple[Value, ...]
    typed: Typed
    # Whether a trace can write through it.
    is_writable: bool


class ArrayHandle:
    """A view of a pending array is derived from its `owner` at each use.

    Its `node` then only tells its type.
    """

    __slots__ = (
        "membrane",
        "node",
        "owner",
        "partial_writes",
        "proxy",
        "refusal",
        "viewed_by",
        "views",
    )
    proxy: "weakref.ref[Proxy]"

    def __init__(self, membrane: "Recorder", node: Value) -> None:
        self.membrane, self.node = membrane, node
        self.owner: Proxy | None = None
        self.views: tuple[ViewStep, ...] = ()
        self.partial_writes = 0
        # Of an owner: the operations by which its views were taken.
        self.viewed_by: set[Operation] = set()
        # Why it may be used in arithmetic only.
        self.refusal: str | None = None

    @property
    def value(self) -> Any:
        return self.membrane.arrays.settled(self).array

    @property
    def name(self) -> Name | None:
        return self.membrane.arrays.settled(self).name
