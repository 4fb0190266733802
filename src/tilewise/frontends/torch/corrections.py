"""Where PyTorch's tracing departs from eager, and what makes it follow eager instead."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch

from tilewise.frontends.torch.decompositions import decompositions
from tilewise.frontends.torch.lowering import rule_name
from tilewise.frontends.torch.rehearsal import rehearse
from tilewise.frontends.torch.running import why_not_tensor
from tilewise.interop.torch import compat

aten = torch.ops.aten

_COMPARISONS = (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge)


@contextmanager
def as_in_eager(is_dynamic: bool) -> Iterator[None]:
    # Tracing's own forms of the shrinks have other gradients at their bounds.
    forms = {
        aten.dropout.default: _dropout,
        aten.hardshrink.default: None,
        aten.softshrink.default: None,
    }
    if not is_dynamic:  # PyTorch's own resizing would tie symbolic sizes to their values.
        forms |= dict.fromkeys(_resizing_ops())
    rewrites: dict[Any, Callable[..., Any]] = {
        aten.masked_fill_.Scalar: _masked_fill_in_place,
        aten.masked_fill_.Tensor: _masked_fill_in_place,
        **{op.Tensor: partial(_with_varying_float, op) for op in (aten.add, aten.sub)},
        **{op.Tensor: partial(_with_varying_float, op) for op in (aten.add_, aten.sub_)},
        **{op.Scalar: partial(_with_varying_float, op) for op in _COMPARISONS},
    }
    with (
        compat.traced_as(forms),
        compat.rewritten(rewrites),
        compat.fake_results_mended(_as_eager_stores),
    ):
        yield


@cache
def _resizing_ops() -> list[Any]:
    """The ops behind `interpolate`, which tracing would turn into dozens of far slower gathers."""
    packets = [getattr(aten, name) for name in dir(aten) if "upsample" in name]
    return [getattr(packet, name) for packet in packets for name in packet.overloads()]


def _dropout(x: Any, p: float, train: bool) -> Any:
    """Dropout. One that is off returns its operand, so that an update of either shows in both."""
    return aten.native_dropout(x, p, train)[0] if train and p != 0 else x


def _masked_fill_in_place(x: Any, mask: Any, value: Any) -> Any:
    """`masked_fill_` that keeps x's strides, and does not take on those of a contiguous result."""
    if why_not_tensor(x) or x.is_contiguous():
        return NotImplemented
    return x.copy_(x.masked_fill(mask, value))


def _with_varying_float(op: Callable[..., Any], *operands: Any, **options: Any) -> Any:
    """PyTorch turns a float that varies between calls into a tensor, and then drops `alpha`.

    That tensor would also widen a 0-d operand. PyTorch does turn a product correctly.
    """
    x = next(filter(torch.is_tensor, operands), None)
    varies = any(isinstance(operand, torch.SymFloat) for operand in operands)
    if x is None or not varies or (x.ndim and not options):
        return NotImplemented
    one, dtype = torch.ones((), dtype=torch.float64, device="cpu"), torch.result_type(x, 1.0)
    return op(
        *(x if operand is x else (one * operand).to(dtype) for operand in operands), **options
    )


def _as_eager_stores(op: Any, args: Any, kwargs: Any, results: Any) -> Any:
    if results is NotImplemented or not (rule_name(op) or op in decompositions()):
        return results
    return rehearse(op, args, kwargs).mended(results, lambda tensor, layout: layout.empty(tensor))
