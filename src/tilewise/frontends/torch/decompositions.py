"""Which of PyTorch's own decompositions to use: those that leave ops that we can fuse."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from tilewise.frontends.torch.lowering import rounded, rule_name
from tilewise.frontends.torch.memory import is_contiguous
from tilewise.frontends.torch.program import DTYPES, as_tuple
from tilewise.frontends.torch.rehearsal import EagerLayout, rehearse
from tilewise.frontends.torch.running import why_not_tensor
from tilewise.interop.torch import compat

aten = torch.ops.aten

_NAMES = """
    addcdiv addcmul celu deg2rad elu frac glu hardshrink hardsigmoid hardswish hardtanh heaviside
    isneginf isposinf leaky_relu lerp log_sigmoid_forward logaddexp2 mish nan_to_num rad2deg
    _prelu_kernel sinc softshrink special_entr special_xlog1py threshold

    elu_backward gelu_backward glu_backward hardsigmoid_backward hardswish_backward
    hardtanh_backward leaky_relu_backward log_sigmoid_backward mish_backward
    _prelu_kernel_backward sigmoid_backward silu_backward softplus_backward tanh_backward
    threshold_backward

    aminmax count_nonzero linalg_vector_norm nansum native_group_norm native_group_norm_backward
    native_layer_norm_backward _safe_softmax _softmax_backward_data _log_softmax_backward_data
    _native_batch_norm_legit _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training native_batch_norm native_batch_norm_backward

    binary_cross_entropy_with_logits huber_loss huber_loss_backward mse_loss mse_loss_backward
    smooth_l1_loss soft_margin_loss soft_margin_loss_backward

    native_dropout_backward new_full new_ones new_zeros stack unbind
"""

_MEAN = 1
_HALVES = (torch.float16, torch.bfloat16)
# On 16-bit tensors, eager rounds these ops' scalars, where the decompositions keep them in float32.
_ROUNDS_SCALARS = {
    "huber_loss": (torch.bfloat16,),
    "huber_loss_backward": _HALVES,
    "smooth_l1_loss": (torch.float16,),
    "special_xlog1py": _HALVES,
}
# Eager works these out in float32, where the decompositions round a scalar or a step.
_WIDE = (
    "_native_batch_norm_legit_functional",
    "native_dropout_backward",
    "softshrink",
    "threshold_backward",
)
# Eager composes these of other ops too, so it does not begin by converting their operands.
_COMPOSED = ("binary_cross_entropy_with_logits", "soft_margin_loss", "soft_margin_loss_backward")


def _shrink_backward(grad: Any, x: Any, bound: Any) -> Any:
    return torch.where(x.abs() <= bound, 0, grad)


def _logit_backward(grad: Any, x: Any, eps: float | None = None) -> Any:
    """The gradient of logit, with the upper bound worked out in the tensor's dtype, as in eager."""
    wide = torch.promote_types(x.dtype, torch.float32)
    derivative = (grad.to(wide) / (x.to(wide) * (1 - x.to(wide)))).to(x.dtype)
    if eps is None or eps < 0:
        return torch.where((x < 0) | (x > 1), torch.nan, derivative)
    low = rounded(eps, DTYPES[x.dtype])
    return torch.where((x < low) | (x > 1 - low), 0, derivative)


def _smooth_l1_backward(grad: Any, x: Any, target: Any, reduction: int, beta: float) -> Any:
    """The gradient of smooth L1 loss. PyTorch's own decomposition turns a NaN into zero."""
    wide = torch.promote_types(grad.dtype, torch.float32)
    gap = x.to(wide) - target.to(wide)
    derivative = torch.where(gap <= -beta, -1, torch.where(gap >= beta, 1, gap / beta))
    share = 1 / x.numel() if reduction == _MEAN else 1
    return (derivative * share * grad.to(wide)).to(grad.dtype)


def _group_norm_backward(grad: Any, x: Any, *arguments: Any) -> Any:
    """PyTorch's own formulas, all in one shape, so that each group is done while it is in cache."""
    mean, scale, weight, batch, channels, area, groups, wanted = arguments
    if weight is None or x.dtype in _HALVES or weight.dtype != x.dtype or not is_contiguous(x):
        op = aten.native_group_norm_backward.default
        return compat.decompositions_of([op])[op](grad, x, *arguments)
    shape = x.shape
    grad, x = (one.reshape(batch, groups, channels // groups, area) for one in (grad, x))
    mean, scale = (one.reshape(batch, groups, 1, 1) for one in (mean, scale))
    weight, share = weight.reshape(groups, -1, 1), 1 / (channels // groups * area)
    products, sums = (grad * x).sum(3, keepdim=True), grad.sum(3, keepdim=True)
    product, total = ((one * weight).sum(2, keepdim=True) for one in (products, sums))
    slope = (total * mean - product) * scale * scale * scale * share
    offset = -slope * mean - total * scale * share
    gradients = (
        (grad * (scale * weight) + x * slope + offset).reshape(shape),
        ((products - sums * mean) * scale).sum(0).reshape(channels),
        sums.sum(0).reshape(channels),
    )
    return tuple(
        one if is_wanted else None for one, is_wanted in zip(gradients, wanted, strict=True)
    )


_OWN: dict[Any, Callable[..., Any]] = {
    aten.native_group_norm_backward.default: _group_norm_backward,
    aten.smooth_l1_loss_backward.default: _smooth_l1_backward,
    aten.hardshrink_backward.default: _shrink_backward,
    aten.softshrink_backward.default: _shrink_backward,
    aten.logit_backward.default: _logit_backward,
}


def _where_it_fuses(op: Any, decompose: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Decompose an op only where its parts fuse. In PyTorch they would be slower than the whole."""
    values = [*args, *kwargs.values()]
    values += [part for value in values if isinstance(value, list | tuple) for part in value]
    tensors = list(filter(torch.is_tensor, values))
    # Under autocast it would save its statistics in 16 bits, where eager's backward wants 32.
    is_mixed_norm = "batch_norm" in str(op) and len({tensor.dtype for tensor in tensors}) > 1
    if is_mixed_norm or any(map(why_not_tensor, tensors)):
        return NotImplemented
    if (rehearsal := rehearse(op, args, kwargs)).may_raise:
        return NotImplemented
    results = _with_eagers_scalars(op.overloadpacket.__name__, partial(decompose, **kwargs), args)
    return results if results is NotImplemented else rehearsal.mended(results, _stored_as)


def _with_eagers_scalars(name: str, decompose: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    floats = [arg for arg in args if torch.is_tensor(arg) and arg.is_floating_point()]
    dtypes = {tensor.dtype for tensor in [tensor for tensor in floats if tensor.ndim] or floats}
    if len(dtypes) != 1 or (dtype := dtypes.pop()) not in _HALVES or name in _COMPOSED:
        return decompose(*args)
    is_wide = name in _WIDE

    def loaded(value: Any) -> Any:
        if torch.is_tensor(value) and value.dtype != torch.bool:
            return value.to(dtype).float() if is_wide else value.to(dtype)
        if isinstance(value, float | torch.SymFloat) and dtype in _ROUNDS_SCALARS.get(name, ()):
            return rounded(value, DTYPES[dtype])
        return value

    results = decompose(*map(loaded, args))
    if not is_wide:
        return results
    narrow = tuple(result.to(dtype) for result in as_tuple(results))
    return narrow if isinstance(results, tuple) else narrow[0]


def _stored_as(tensor: Any, layout: EagerLayout) -> Any:
    return aten.copy(layout.empty(tensor), tensor)


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    found = compat.decompositions_of([getattr(aten, name) for name in _NAMES.split()]) | _OWN
    return {
        op: partial(_where_it_fuses, op, decompose)
        for op, decompose in found.items()
        if not rule_name(op)
    }
