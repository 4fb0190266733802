"""Writing to part of an array: `y[mask] = value`, and NumPy's `out=` and `where=`.

`x[mask]` has a length that depends on the data. It is traced as a `MASKED` node, which is good
only for element-wise work that ends in `y[mask] = ...`. There it becomes x again.
"""

from typing import Any

from tilewise._errors import BadTypeError, BadValueError, UnsupportedError
from tilewise.ir.dtypes import BOOL, INTEGERS
from tilewise.ir.graph import substitute, topological_order
from tilewise.ir.node import INPUT, Node
from tilewise.ops.along.registry import AXIS_OPS, along
from tilewise.ops.definitions import where
from tilewise.ops.forms.conversions import astype
from tilewise.ops.forms.refusals import GATHER
from tilewise.ops.forms.registry import composition, form, to
from tilewise.ops.needs import current_run
from tilewise.ops.traced import Traced, as_traced, current_updater

# (x, mask)
MASKED = "masked"
MASKED_MESSAGE = (
    f"x[mask] {GATHER} It works only on the way to y[mask] = ..., with the same mask. For a sum, "
    "write np.sum(x, where=mask)."
)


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
        is_checked = new.weak and new.dtype in INTEGERS
        new = to(new, target.dtype) if is_checked else astype(new, target.dtype)
    return where(mask, new, target)


def _require_mask(mask: Traced) -> None:
    if mask.weak or mask.dtype != BOOL:
        mask.need_value(f"Indexing by an array {GATHER}")


@composition
def masked(x: Traced, mask: Traced) -> Traced:
    _require_mask(mask)
    return Traced(Node(MASKED, x.dtype, (x.node, mask.node)))


def _arrays_under(node: Node) -> set[Node]:
    """What gives a value its shape: arguments, ops along axes and parts under a mask."""
    ends = {INPUT, MASKED, *AXIS_OPS}
    nodes = topological_order([node], arguments=lambda it: () if it.op in ends else it.args)
    run = current_run.get()
    return {it for it in nodes if it.op in ends} - (run.numbers if run else set())


def _extra_axes(x: Traced, mask: Traced) -> int:
    """How many more axes than the mask x has. It often shows without the ranks."""
    if _arrays_under(x.node) == _arrays_under(mask.node):
        return 0
    if x.ndim < mask.ndim:
        raise BadValueError(
            f"A mask of {mask.ndim} axes can't index an array of {x.ndim}. Use np.where(mask, a, "
            "b), which broadcasts."
        )
    return int(x.ndim - mask.ndim)


def _padded(x: Traced, count: int) -> Traced:
    """A mask lies along the first axes, where broadcasting would put it along the last."""
    return along("expand_dims", x, axes=tuple(range(-count, 0))) if count else x


@composition
def _assigned(target: Traced, mask: Traced, value: Any) -> Traced:
    _require_mask(mask)
    new, extra = as_traced(value), _extra_axes(target, mask)
    whole: dict[Node, Node] = {}
    for node in _arrays_under(new.node):
        if node.op != MASKED:
            if Traced(node).ndim > extra:
                raise UnsupportedError(
                    "y[mask] = values, with one value for each true element, is a scatter, which "
                    "a kernel can't do. Write y[mask] = values[mask] on an array of y's shape."
                )
            continue
        part = Traced(node.args[0])
        if node.args[1] is not mask.node or _extra_axes(part, mask) != extra:
            raise UnsupportedError(MASKED_MESSAGE)
        # Elements outside the mask would send NaN into the gradient of a root or a logarithm.
        whole[node] = where(_padded(mask, extra), part, to(True, part.dtype)).node
    [node] = substitute([new.node], whole)
    return _merged(target, Traced(node, new.weak), _padded(mask, extra), "item")


def assign_masked(target: Traced, mask: Traced, value: Any) -> None:
    store(target, _assigned(target, mask, value), "item")


@form("copyto")
def _copyto(dst: Any, src: Any, casting: str = "same_kind", where: Any = True) -> None:
    store(dst, src, "item" if casting == "unsafe" else "out", where)


@form(".fill")
def _fill(x: Traced, value: Any) -> None:
    store(x, value, "item")
