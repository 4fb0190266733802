"""Writing to part of an array: `y[mask] = value`, and NumPy's `out=` and `where=`.

`x[mask]` has a length that depends on the data. It is traced as a `MASKED` node, which is good
only for element-wise work that ends in `y[mask] = ...` or in a reduction. There it becomes x again.
"""

import operator
from typing import Any

import numpy as np

from tilewise._errors import BadTypeError, BadValueError, UnsupportedError
from tilewise.frontends.python.forms.conversions import assignable
from tilewise.frontends.python.forms.gathers import by_arrays
from tilewise.frontends.python.forms.refusals import INDEX_MESSAGE, MASKED_MESSAGE
from tilewise.frontends.python.forms.registry import composition, form, to
from tilewise.frontends.python.forms.sizes import rank_of
from tilewise.ir.dtypes import BOOL
from tilewise.ir.graph import substitute, topological_order
from tilewise.ir.node import INPUT, Node
from tilewise.ops.along.registry import AXIS_OPS, along
from tilewise.ops.definitions import where
from tilewise.ops.guards import MASKED, current_run
from tilewise.ops.traced import Traced, as_traced, current_updater


def store(target: Any, value: Any, how: str, mask: Any = True) -> Traced:
    """`target` takes the value wherever the mask, which broadcasts, is true."""
    updater = current_updater.get()
    if updater is None or not isinstance(target, Traced):
        raise BadTypeError(
            "Inside a kernel, only an argument or a value computed from one can be written to. "
            "Make the array with np.zeros_like(x), or use the returned value."
        )
    return updater.store(target, value if mask is True else _merged(target, value, mask, how), how)


@composition
def _merged(target: Traced, value: Any, mask: Any, how: str) -> Traced:
    new = as_traced(value)
    # Any other value keeps its dtype, for the update to judge.
    if how == "item" or new.dtype.kind == target.dtype.kind:
        new = assignable(new, target.dtype)
    return where(mask, new, target)


def _require_mask(mask: Traced) -> None:
    if mask.weak or mask.dtype != BOOL:
        mask.guard_value(INDEX_MESSAGE)


def _note_part() -> None:
    if run := current_run.get():
        run.has_masked_parts = True


@composition
def _part(x: Traced, mask: Traced, start: int | None) -> Traced:
    if not mask.weak and mask.dtype != BOOL and rank_of(mask):
        return by_arrays(x, [..., mask] if start is None else [*[slice(None)] * start, mask])
    _require_mask(mask)
    _note_part()
    return Traced(Node(MASKED, x.dtype, (x.node, mask.node), start))


def masked(x: Traced, mask: Traced, start: int | None) -> Traced:
    _note_part()
    return _part(x, mask, start)


def may_be_part(value: Any) -> bool:
    run = current_run.get()
    if not (run and run.has_masked_parts and isinstance(value, Traced)):
        return False
    return bool(value.recorder) or any(node.op == MASKED for node in _arrays_under(value.node))


def refuse_parts(value: Any) -> None:
    if may_be_part(value):
        raise UnsupportedError(MASKED_MESSAGE)


def _arrays_under(node: Node) -> set[Node]:
    """What gives a value its shape: arguments, ops along axes and parts under a mask."""
    ends = {INPUT, MASKED, *AXIS_OPS}
    nodes = topological_order([node], arguments=lambda node: () if node.op in ends else node.args)
    run = current_run.get()
    return {node for node in nodes if node.op in ends} - (run.numbers if run else set())


def _axes_after(x: Traced, mask: Traced, start: int | None) -> int:
    """How many axes of x follow those of the mask. That often shows without the ranks."""
    if start is None or (start == 0 and _arrays_under(x.node) == _arrays_under(mask.node)):
        return 0
    if x.ndim < start + mask.ndim:
        raise BadValueError(
            f"A mask of {mask.ndim} axes can't index an array of {x.ndim}. Use np.where(mask, a, "
            "b), which broadcasts."
        )
    return int(x.ndim - start - mask.ndim)


def _padded(x: Traced, count: int) -> Traced:
    """x with `count` more axes at its end, or broadcasting would put a mask along the last ones."""
    return along("expand_dims", x, axes=tuple(range(-count, 0))) if count else x


def _spread(value: Traced, mask: Traced, after: int) -> Traced:
    """A value that was computed for the elements under the mask, computed for all."""
    arrays = _arrays_under(value.node)
    has_parts = any(node.op == MASKED for node in arrays)
    whole: dict[Node, Node] = {}
    for node in arrays:
        array = Traced(node.args[0] if node.op == MASKED else node)
        if node.op == MASKED:
            if node.args[1] is not mask.node or _axes_after(array, mask, node.attribute) != after:
                raise UnsupportedError(MASKED_MESSAGE)
        elif array.ndim > after:
            raise UnsupportedError(
                "An array with one value for each true element of a mask needs a scatter, which a "
                "kernel can't do. Write y[mask] = values[mask], with values of y's shape."
            )
        if has_parts:
            # Elements outside the mask would send NaN into the gradient of a root or a logarithm.
            whole[node] = where(_padded(mask, after), array, to(True, array.dtype)).node
    return Traced(substitute([value.node], whole)[0], value.weak)


def unmasked(value: Traced) -> tuple[Traced, Any]:
    """For a reduction of all its elements: a value in the full shape, and where it counts."""
    part = next((node for node in _arrays_under(value.node) if node.op == MASKED), None)
    if part is None:
        return value, True
    x, mask = map(Traced, part.args)
    after = _axes_after(x, mask, part.attribute)
    return _spread(value, mask, after), _padded(mask, after)


@composition
def _assigned(target: Traced, mask: Traced, start: int | None, value: Any) -> Traced:
    _require_mask(mask)
    after = _axes_after(target, mask, start)
    return _merged(target, _spread(as_traced(value), mask, after), _padded(mask, after), "item")


def assign_masked(target: Traced, mask: Traced, start: int | None, value: Any) -> None:
    store(target, _assigned(target, mask, start, value), "item")


@form("putmask")
def _putmask(a: Traced, mask: Any, values: Any) -> None:
    """np.putmask, whose values repeat along the flattened array, and do not broadcast."""
    if np.ndim(values) and np.shape(values) != np.shape(a):
        count = operator.index(np.size(a))
        repeats = -(-count // max(operator.index(np.size(values)), 1))
        values = np.tile(np.ravel(as_traced(values)), repeats)[:count].reshape(a.shape)
    if isinstance(mask, Traced) and not mask.recorder and mask.ndim != a.ndim:
        mask = mask.reshape(a.shape)
    store(a, values, "item", mask)


@form("copyto")
def _copyto(dst: Any, src: Any, casting: str = "same_kind", where: Any = True) -> None:
    store(dst, src, "item" if casting == "unsafe" else "out", where)


@form(".fill")
def _fill(x: Traced, value: Any) -> None:
    store(x, value, "item")
