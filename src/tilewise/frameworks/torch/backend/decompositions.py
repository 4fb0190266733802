"""Which of PyTorch's own decompositions to use: those that leave ops that we can fuse."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from tilewise.frameworks.torch import compat
from tilewise.frameworks.torch.backend.admission import why_not_tensor
from tilewise.frameworks.torch.backend.lowering import rule_name

_NAMES = """
    addcdiv addcmul celu deg2rad elu frac glu hardshrink hardsigmoid hardswish hardtanh heaviside
    isneginf isposinf leaky_relu lerp log_sigmoid_forward logaddexp2 mish nan_to_num rad2deg
    _prelu_kernel sinc softshrink special_entr special_xlog1py threshold

    elu_backward gelu_backward glu_backward hardsigmoid_backward hardswish_backward
    hardtanh_backward leaky_relu_backward log_sigmoid_backward logit_backward mish_backward
    _prelu_kernel_backward sigmoid_backward silu_backward softplus_backward tanh_backward
    threshold_backward

    aminmax count_nonzero linalg_vector_norm nansum native_group_norm native_group_norm_backward
    native_layer_norm_backward _safe_softmax _softmax_backward_data _log_softmax_backward_data
    _native_batch_norm_legit _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training native_batch_norm native_batch_norm_backward

    binary_cross_entropy_with_logits huber_loss huber_loss_backward mse_loss mse_loss_backward
    smooth_l1_loss smooth_l1_loss_backward soft_margin_loss soft_margin_loss_backward

    native_dropout_backward new_full new_ones new_zeros stack unbind
"""


def _where_it_fuses(op: Any, decompose: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """In PyTorch, the pieces would be slower than the whole."""
    values = [*args, *kwargs.values()]
    values += [part for it in values if isinstance(it, list | tuple) for part in it]
    tensors = [it for it in values if isinstance(it, torch.Tensor)]
    # Under autocast it would save its statistics in 16 bits, where eager's backward wants 32.
    is_mixed_norm = "batch_norm" in str(op) and len({it.dtype for it in tensors}) > 1
    if is_mixed_norm or any(map(why_not_tensor, tensors)):
        return NotImplemented
    return decompose(*args, **kwargs)


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    found = compat.decompositions_of([getattr(torch.ops.aten, it) for it in _NAMES.split()])
    return {op: partial(_where_it_fuses, op, it) for op, it in found.items() if not rule_name(op)}
