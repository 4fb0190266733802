"""What eager PyTorch does with a call, found by running it on tensors with two elements an axis.

A graph is traced with fake tensors. Those raise no error for a scalar that overflows, and some ops
give them other strides or dtypes than real ones get.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from tilewise.frontends.torch.lowering import CHECKING, rule_name
from tilewise.frontends.torch.program import SYMBOLS, as_tuple
from tilewise.frontends.torch.running import hints_of, why_not_tensor
from tilewise.interop.torch import compat
from tilewise.ir.dtypes import Shape

_MOST_SIZE = 2
# The shapes of their operands are tied in ways that small tensors don't keep.
_NOT_REHEARSED = (
    *("_unsafe_view", "glu_backward", "select_backward", "slice_backward"),
    *("arange", "select_scatter", "slice_scatter"),
)


class EagerLayout(NamedTuple):
    """How eager stores a result."""

    dtype: Any
    # The axes, outermost first.
    order: Shape

    @classmethod
    def of(cls, tensor: Any) -> "EagerLayout | None":
        if tensor is None or not tensor.numel():
            return None
        axes, shape, strides = range(tensor.ndim), tensor.shape, tensor.stride()
        return cls(tensor.dtype, tuple(sorted(axes, key=lambda n: (-strides[n], shape[n] == 1))))

    def fits(self, tensor: Any) -> bool:
        if tensor.ndim != len(self.order):  # A placeholder for a result that nothing reads.
            return True
        shape, strides = hints_of(tensor.shape), hints_of(tensor.stride())
        steps = [strides[axis] for axis in self.order if shape[axis] > 1]
        return tensor.dtype == self.dtype and steps == sorted(steps, reverse=True) and all(steps)

    def empty(self, model: Any) -> Any:
        return torch.empty_permuted(model.shape, self.order, dtype=self.dtype, device=model.device)


class Rehearsal(NamedTuple):
    # Whether eager raises an error, or would for some value of a symbolic number or a 0-d tensor.
    may_raise: bool = False
    # Of each result. None for one that is missing or empty.
    layouts: tuple[EagerLayout | None, ...] = ()

    def mended(self, results: Any, remake: Callable[[Any, EagerLayout], Any]) -> Any:
        """The results, with `remake(tensor, layout)` for each that eager stores otherwise."""
        if not self.layouts:
            return results
        mended = tuple(
            remake(tensor, layout)
            if layout and tensor is not None and not layout.fits(tensor)
            else tensor
            for tensor, layout in zip(as_tuple(results), self.layouts, strict=True)
        )
        return mended if isinstance(results, tuple | list) else mended[0]


class _Miniature(NamedTuple):
    dtype: Any
    shape: Shape
    strides: Shape

    def filled(self, may_be_index: bool) -> Any:
        """A real tensor of this layout.

        Some ops read a 0-d tensor as a scalar, so it holds what is likeliest to overflow.
        """
        value = 1
        if not self.shape and self.dtype != torch.bool:
            value = (torch.finfo if self.dtype.is_floating_point else torch.iinfo)(self.dtype).max
        if may_be_index and not self.dtype.is_floating_point:
            value = 0
        memory = torch.full([1 + sum(self.strides)], value, dtype=self.dtype, device="cpu")
        return memory.as_strided(self.shape, self.strides)


def rehearse(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Rehearsal:
    arguments = compat.arguments_of(op, args, kwargs)
    is_skipped = op.is_view or compat.mutates(op) or op.overloadpacket.__name__ in _NOT_REHEARSED
    if is_skipped or not all(_is_known(arg.value) for arg in arguments):
        return Rehearsal()
    given = [arg for place, arg in enumerate(arguments) if place < len(args) or arg.name in kwargs]
    small = {arg.name: _shrunk(arg.value, arg.is_symbolic_size) for arg in given}
    if "group" in small:
        image = small["input" if "input" in small else "grad_out"].shape[2:]
        small |= {"group": min(small["group"], _MOST_SIZE), "HxW": torch.Size(image).numel()}
    if "pad" in small:  # It would cut off more than there is.
        small["pad"] = tuple(max(width, 0) for width in small["pad"])
    if "correction" in small:  # It would warn of too few elements.
        small["correction"] = 0
    types = (*map(type, small.values()), torch.get_default_dtype())
    return _run(op, tuple(small.items()), types)


def _is_known(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_known, value))
    if isinstance(value, torch.Tensor):
        return why_not_tensor(value) is None
    if isinstance(value, torch.device):
        return bool(value.type == "cpu")
    return not isinstance(value, SYMBOLS) or hints_of([value]) != (None,)


def _shrunk(value: Any, is_size: bool) -> Any:
    if isinstance(value, tuple | list):
        return tuple(_shrunk(part, is_size) for part in value)
    if isinstance(value, torch.Tensor):
        return _miniature_of(value)
    if is_size and value is not None:
        return min(*hints_of([value]), _MOST_SIZE)
    if isinstance(value, torch.SymInt):
        return torch.iinfo(torch.int64).max
    return hints_of([value])[0]


def _miniature_of(tensor: Any) -> _Miniature:
    """A tiny tensor's description, with the order of the strides and their zeros, ties and gaps."""
    shape, strides = hints_of(tensor.shape), hints_of(tensor.stride())
    sizes = tuple(min(size, _MOST_SIZE) for size in shape)
    small, extent, small_extent = {0: 0}, 1, 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if stride not in small:
            least = max(small_extent, max(small.values()) + 1)
            small[stride] = small_extent if stride == extent else 2 * least
        if stride and size > 1:
            extent, small_extent = stride * size, small[stride] * _MOST_SIZE
    return _Miniature(tensor.dtype, sizes, tuple(small[stride] for stride in strides))


@lru_cache(4096)
def _run(op: Any, arguments: tuple[tuple[str, Any], ...], types: tuple[Any, ...]) -> Rehearsal:
    """Run the op in eager on miniatures.

    `types` is for the cache, to which 1, 1.0 and True are otherwise one key.
    """

    def real(value: Any) -> Any:
        if isinstance(value, _Miniature):
            return value.filled(rule_name(op) in CHECKING)
        return list(map(real, value)) if isinstance(value, tuple) else value

    with compat.outside_tracing():
        try:
            results = op(**{name: real(value) for name, value in arguments})
        except (RuntimeError, TypeError, ValueError, IndexError):
            return Rehearsal(may_raise=True)
    return Rehearsal(layouts=tuple(map(EagerLayout.of, as_tuple(results))))
