"""The record of an op along axes, and the table of all such records."""

import json
import operator
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass
from enum import Enum
from functools import partial
from typing import Any

from tilewise._errors import BadTypeError, BadValueError
from tilewise.ir.axes import Along
from tilewise.ir.dtypes import FLOAT64, DType, Shape, is_int4
from tilewise.ir.node import Node
from tilewise.ir.shapes import broadcasts_to
from tilewise.ops.along.rows import Rows, expanded_shape, kept_shape, resolve_axes
from tilewise.ops.registry import Precision
from tilewise.ops.traced import Traced, as_traced, current_precision, promote, recordable


class Form(Enum):
    """The shape of a result."""

    REDUCED = "the operand's, without the axes or with size 1 along them"
    SAME = "the operand's"
    EXPANDED = "the operand's, with new axes of size 1"
    LIKE = "the second operand's, whose values are not read"
    SIZE = "none: it is one number"
    JOINED = "the operands', joined along the one axis"
    OWN = "what `measure` says. The axes are those that vmap has put in front"


@dataclass(frozen=True)
class AxisOp:
    # Pickles hold it. After a colon, what sets it apart from the public op.
    name: str
    # (rows, *operands) to the result, in element-wise ops and reductions. Reduced axes stay.
    compose: Callable[..., Traced]
    _: KW_ONLY
    form: Form = Form.REDUCED
    # The result's dtype, from the first operand's.
    rule: Callable[[DType], DType] = lambda dtype: dtype
    # (an `Over`, the result's gradient, the result, *operands) to the first operand's gradient, or
    # a tuple with one for each. For a reduction, the first two keep their axes. None: zero.
    derivative: Callable[..., Any] | None = None
    # The name of a second operand, one float64 for each row.
    setting: str | None = None
    needs_elements: bool = False
    # Whether a float result may be rounded more than once, so that "exact" is refused.
    approximates: bool = True
    # How many of the operands are arrays. None: all. The others are integers, computed from sizes.
    arrays: int | None = None
    # Where the form does not tell: the result's shape, and (the operands' ranks, the number of
    # axes, *`Rows.arguments`) to its rank.
    measure: Callable[[Rows], Shape] | None = None
    rank: Callable[..., int] | None = None

    @property
    def title(self) -> str:
        return self.name.partition(":")[0]

    def axes(self, along: Along, rank: int) -> tuple[int, ...]:
        added = len(along.axes or ()) if self.form is Form.EXPANDED else 0
        return resolve_axes(self.title, along.axes, rank + added)

    def shape(self, along: Along, shapes: Sequence[Shape]) -> Shape:
        """Sizes may be a framework's symbols."""
        shape = tuple(shapes[0])
        axes = self.axes(along, len(shape))
        if self.form is Form.LIKE:
            return shapes[1]
        if self.form is Form.EXPANDED:
            return expanded_shape(shape, axes)
        if self.form is Form.SIZE:
            return ()
        if self.needs_elements and any(shape[axis] == 0 for axis in axes):
            raise BadValueError(
                f"{self.title} of a zero-size axis has no value: the shape is {shape}. Test for an "
                "empty array first."
            )
        if self.setting and not broadcasts_to(shapes[1], kept_shape(shape, axes)):
            raise BadValueError(
                f"{self.title} takes a number as {self.setting}, not the shape {tuple(shapes[1])}."
            )
        if self.form is Form.SAME:
            return shape
        if along.keepdims:
            return kept_shape(shape, axes)
        return tuple(size for axis, size in enumerate(shape, -len(shape)) if axis not in axes)


Rearranging = partial(
    AxisOp, form=Form.OWN, arrays=1, rank=lambda ranks, *_: ranks[0], approximates=False
)

AXIS_OPS: dict[str, AxisOp] = {}
# It sees each op along axes as it is traced. What it raises comes from the user's own line.
inspector: ContextVar[Callable[[Node], None] | None] = ContextVar("inspector", default=None)


def register(op: AxisOp) -> None:
    AXIS_OPS[op.name] = op


def as_axes(name: str, axis: Any) -> tuple[int, ...] | None:
    """What a user gives as `axis`."""
    if axis is None:
        return None
    if type(axis) is int:  # Small calls feel the rest.
        return (axis,)
    axes = axis if isinstance(axis, tuple | list) else (axis,)
    for it in axes:
        if isinstance(it, bool) or not hasattr(it, "__index__"):
            raise BadTypeError(f"{name} takes an integer, a tuple or None as axis, not {axis!r}.")
    return tuple(operator.index(it) for it in axes)


def describe(name: str, *arguments: Any) -> tuple[str, list[Traced]]:
    """A NumPy function and its arguments as text, and the traced numbers that it leaves open."""
    sizes: list[Traced] = []

    def plain(item: Any) -> Any:
        if isinstance(item, Traced):
            sizes.append(item)
            return {}
        if isinstance(item, slice):
            return {"slice": [item.start, item.stop, item.step]}
        if item is ...:
            return {"ellipsis": True}
        return list(item) if isinstance(item, Sequence) else item.tolist()

    try:
        return json.dumps([name, *arguments], default=plain), sizes
    except AttributeError:
        raise BadTypeError(f"{name} takes integers, not {arguments!r}.") from None


def arguments_of(how: str, sizes: Iterator[int]) -> tuple[Any, ...]:
    def restored(item: Any) -> Any:
        match item:
            case list():
                return tuple(map(restored, item))
            case {"slice": bounds}:
                return slice(*restored(bounds))
            case dict():
                return ... if item else next(sizes)
        return item

    return tuple(restored(json.loads(how or "[]")))


def name_of(how: str) -> str:
    return str(json.loads(how)[0])


def title_of(node: Node) -> str:
    """What the user wrote."""
    return name_of(node.attribute.how) if node.attribute.how else AXIS_OPS[node.op].title


@recordable
def along(
    name: str,
    *operands: Any,
    axes: tuple[int, ...] | None = None,
    keepdims: bool = False,
    precision: Precision | None = None,
    how: str = "",
) -> Traced:
    """An op along axes on traced values. No precision means the kernel's."""
    op = AXIS_OPS[name]
    first, *others = map(as_traced, operands)
    if is_int4(first.dtype):
        raise BadTypeError(
            f"{op.title} does not take int4; only isfinite does. Convert to int8 first."
        )
    args = (first.node, *(promote(it, FLOAT64) if op.setting else it.node for it in others))
    precision = precision or current_precision.get()
    node = Node(name, op.rule(first.dtype), args, Along(axes, keepdims, precision, how))
    if inspect := inspector.get():
        inspect(node)
    return Traced(node, weak=op.form is Form.SIZE)


class Over:
    """For derivatives: `over("sum", x)` is another op along the same axes, which it keeps."""

    def __init__(self, attribute: Along) -> None:
        self.axes = attribute.axes
        self._attribute = attribute._replace(keepdims=True)._asdict()

    def __call__(self, name: str, *operands: Any) -> Traced:
        return along(name, *operands, **self._attribute)
