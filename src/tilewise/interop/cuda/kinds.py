"""The kinds of CUDA array: where each keeps its elements, its stream and its allocator.

A library is looked up only once one of its arrays is seen, and so is never imported from here.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Hashable
from functools import cache
from typing import Any

from tilewise.interop.torch.compat import current_stream
from tilewise.ir.dtypes import DType, Shape, as_dtype
from tilewise.ir.layout import Layout
from tilewise.runtime.arguments import Placed, as_host_argument, host_layout, is_python_scalar

HOST = -1


class ArrayKind(ABC):
    name: str

    @abstractmethod
    def locate(self, array: Any) -> tuple[int, int, Hashable, Shape, Shape]:
        """The device (or HOST), the address, and the library's own dtype, shape and strides."""

    @abstractmethod
    def layout(self, array: Any) -> Layout: ...

    @abstractmethod
    def stream(self, device: int) -> int:
        """The handle of the caller's current stream."""

    @abstractmethod
    def stride_unit(self, dtype: DType) -> int:
        """The bytes that the library's strides count."""

    @abstractmethod
    def allocate(self, like: Any, dtype: DType, shape: Shape, strides: Shape) -> tuple[Any, int]:
        """A dense array on the device of `like`, and its address. Strides count elements."""


class _Torch(ArrayKind):
    name = "PyTorch"

    def __init__(self, torch: Any) -> None:
        self._dtype = cache(lambda dtype: getattr(torch, dtype.name))

    def locate(self, array: Any) -> tuple[int, int, Hashable, Shape, Shape]:
        device = array.get_device() if array.is_cuda else HOST
        return device, array.data_ptr(), array.dtype, array.shape, array.stride()

    def layout(self, array: Any) -> Layout:
        dtype = as_dtype(array.dtype)
        strides = tuple(step * dtype.itemsize for step in array.stride())
        return Layout(dtype, tuple(array.shape), strides)

    def stream(self, device: int) -> int:
        return current_stream(device)

    def stride_unit(self, dtype: DType) -> int:
        return dtype.itemsize

    def allocate(self, like: Any, dtype: DType, shape: Shape, strides: Shape) -> tuple[Any, int]:
        tensor = like.new_empty_strided(shape, strides, dtype=self._dtype(dtype))
        return tensor, tensor.data_ptr()


class _CuPy(ArrayKind):
    name = "CuPy"

    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy

    def locate(self, array: Any) -> tuple[int, int, Hashable, Shape, Shape]:
        memory = array.data
        return memory.device_id, memory.ptr, array.dtype, array.shape, array.strides

    def layout(self, array: Any) -> Layout:
        return Layout(array.dtype, array.shape, array.strides)

    def stream(self, device: int) -> int:
        handle: int = self._cupy.cuda.get_current_stream(device).ptr
        return handle

    def stride_unit(self, dtype: DType) -> int:
        return 1

    def allocate(self, like: Any, dtype: DType, shape: Shape, strides: Shape) -> tuple[Any, int]:
        axes = list(range(len(shape)))
        outermost_first = sorted(axes, key=lambda axis: -strides[axis])
        with like.device:
            array = self._cupy.empty(tuple(shape[axis] for axis in outermost_first), dtype)
        if outermost_first != axes:
            array = array.transpose(tuple(map(outermost_first.index, axes)))
        return array, array.data.ptr


class _KindsByType(dict[type, ArrayKind | None]):
    """None for a type that is not a GPU library's array."""

    def __missing__(self, type_: type) -> ArrayKind | None:
        torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
        kind: ArrayKind | None = None
        if torch and issubclass(type_, torch.Tensor):
            kind = _Torch(torch)
        elif cupy and issubclass(type_, cupy.ndarray):
            kind = _CuPy(cupy)
        self[type_] = kind
        return kind


KINDS = _KindsByType()


def is_cuda_array(value: Any) -> bool:
    kind = KINDS[type(value)]
    if kind is None:
        # Not `hasattr` of the value, since a tracer's proxy answers for any name.
        name = "__cuda_array_interface__"
        return hasattr(type(value), name) or isinstance(getattr(value, name, None), dict)
    return bool(getattr(value, "is_cuda", True))


def place(value: Any) -> Placed:
    """An argument of any kind. A host array stands for a fresh, and so aligned, one on a GPU."""
    kind = KINDS[type(value)]
    if kind is None:
        return Placed(host_layout(as_host_argument(value)), None if is_python_scalar(value) else 0)
    device, address, *_ = kind.locate(value)
    return Placed(kind.layout(value), 0 if device == HOST else address)
