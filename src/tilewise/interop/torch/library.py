"""Tensors in a recorded call: their views, their updates, and the methods that differ."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tilewise._errors import UnsupportedError
from tilewise.frontends.python.membrane.script import LAYOUT_GUARD, Name, Script
from tilewise.frontends.python.tensor_methods import tensor_method
from tilewise.interop.torch import calling
from tilewise.interop.torch.short_call import has_modes, is_tracing, is_transformed
from tilewise.interop.torch.tensors import PLAIN_TYPES, TORCH_DTYPES, check_tensor
from tilewise.ir.dtypes import DType, Shape
from tilewise.runtime.recording.inference.typed import Typed
from tilewise.runtime.recording.libraries import Library

assert calling  # Importing it keeps torch.compile out of Tilewise's own frames.

_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
_PLAIN = frozenset(PLAIN_TYPES)
_GUARD = LAYOUT_GUARD + " and {0}.stride() == {4}"


class Tensors(Library):
    priority, result_class = 2, torch.Tensor
    strides_template = "{0}.stride()"

    def typed(self, array: Any) -> Typed:
        if array.dtype not in _DTYPES or array.layout is not torch.strided or array.is_nested:
            check_tensor(array)
        dtype = _DTYPES[array.dtype]
        strides = tuple([step * dtype.itemsize for step in array.stride()])
        return Typed(np.ndarray, dtype, tuple(array.shape), strides)

    def key(self, array: Any) -> object:
        if array.is_nested:
            check_tensor(array)
        if type(array) in PLAIN_TYPES and not is_tracing():
            return type(array), array.dtype, array.shape
        return super().key(array)

    def check_class(self, script: Script, array: Any) -> None:
        if type(array) not in PLAIN_TYPES:  # Its sizes may be symbols at the next call.
            script.close(f"it is given a {type(array).__name__}")

    def guard(self, script: Script, name: Name | None, array: Any) -> None:
        script.require(_GUARD, name or array, type(array), array.dtype, array.shape, array.stride())

    def ruler(self, model: Any, length: int) -> Any:
        return torch.empty_strided((length,), (0,), dtype=torch.bool, device=model.device)

    def dtype(self, dtype: DType) -> Any:
        return TORCH_DTYPES[dtype]

    def method(
        self, name: str, arguments: Sequence[Any], named: Mapping[str, Any]
    ) -> tuple[str, str | None]:
        return tensor_method(name, arguments, named)

    def check_index(self, parts: Sequence[Any]) -> None:
        arrays = [part for part in parts if isinstance(part, np.dtype)]
        if any(dtype == np.uint8 for dtype in arrays):
            raise UnsupportedError(
                "PyTorch reads an index of uint8 as a mask, and NumPy as positions. Convert it to "
                "bool or to int64."
            )
        places = [n for n, part in enumerate(parts) if isinstance(part, np.dtype | int)]
        are_apart = bool(arrays) and places[-1] - places[0] >= len(places)
        rest = [isinstance(part, np.dtype) for part in parts if not isinstance(part, int)]
        if are_apart and not rest[0] and all(rest[rest.index(True) :][: len(arrays)]):
            raise UnsupportedError(
                "PyTorch and NumPy order the axes of x[0, :, indices] differently. Index in two "
                "steps, as in x[0][:, indices]."
            )

    def overlaps(self, first: Any, second: Any) -> bool:
        if type(first) in PLAIN_TYPES and type(second) in PLAIN_TYPES and first is not second:
            try:
                one, other = first.untyped_storage(), second.untyped_storage()
                start, other_start = one.data_ptr(), other.data_ptr()
            except RuntimeError:  # Under torch.func, a tensor has no memory of its own.
                start = other_start = 0
            if start and other_start:
                return bool(-other.nbytes() < other_start - start < one.nbytes())
        bases = [tensor if tensor._base is None else tensor._base for tensor in (first, second)]
        return bases[0] is bases[1]

    @staticmethod
    def _are_plain(tensors: Sequence[Any]) -> bool:
        is_watched = is_tracing() or has_modes() or is_transformed(tensors)
        return not is_watched and _PLAIN.issuperset(map(type, tensors))

    def strided(self, array: Any, shape: Shape, strides: Shape, offset: int) -> Any:
        if is_transformed([array]) or min(strides, default=0) < 0:
            return None
        size = array.element_size()
        start = array.storage_offset() + offset // size
        return array.as_strided(shape, [step // size for step in strides], start)

    def can_write(self, *arrays: Any) -> bool:
        tensors = [array for array in arrays if isinstance(array, torch.Tensor)]
        is_tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        return not is_tracked and self._are_plain(tensors)

    def copy(self, array: Any) -> Any:
        return array.clone()

    def store(self, target: Any, value: Any) -> None:
        target.copy_(torch.as_tensor(value))
