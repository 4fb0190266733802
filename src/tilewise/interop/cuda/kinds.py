"""The kinds of CUDA array: where each keeps its elements, its stream and its allocator.

A library is looked up only once one of its arrays is seen, and so is never imported from here.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

from tilewise.codegen.cuda.indexing import VECTOR_BYTES
from tilewise.interop.torch.compat import current_stream
from tilewise.ir.dtypes import as_dtype
from tilewise.ir.layout import Layout
from tilewise.runtime.arguments import Placed, as_host_argument, host_layout, is_python_scalar

# From an array of the wanted kind and device, to a new array and its address.
Allocator: TypeAlias = Callable[[Any], tuple[Any, int]]

HOST = -1


class ArrayKind(ABC):
    name: str

    @abstractmethod
    def locate(self, array: Any) -> tuple[int, int, Hashable]:
        """The device (or HOST), the address, and a key for the layout that is quick to make."""

    @abstractmethod
    def layout(self, array: Any) -> Layout: ...

    @abstractmethod
    def stream(self, device: int) -> int:
        """The handle of the caller's current stream."""

    @abstractmethod
    def allocator(self, layout: Layout) -> Allocator: ...

    @abstractmethod
    def copy(self, array: Any) -> Any: ...


class _Torch(ArrayKind):
    name = "PyTorch"

    def __init__(self, torch: Any) -> None:
        self._torch = torch

    def locate(self, array: Any) -> tuple[int, int, Hashable]:
        device = array.get_device() if array.is_cuda else HOST
        return device, array.data_ptr(), (array.dtype, array.shape, array.stride())

    def layout(self, array: Any) -> Layout:
        dtype = as_dtype(array.dtype)
        strides = tuple(step * dtype.itemsize for step in array.stride())
        return Layout(dtype, tuple(array.shape), strides)

    def stream(self, device: int) -> int:
        return current_stream(device)

    def allocator(self, layout: Layout) -> Allocator:
        shape, dtype = layout.shape, getattr(self._torch, layout.dtype.name)
        strides = tuple(step // layout.dtype.itemsize for step in layout.strides)

        def allocate(like: Any) -> tuple[Any, int]:
            tensor = like.new_empty_strided(shape, strides, dtype=dtype)
            return tensor, tensor.data_ptr()

        return allocate

    def copy(self, array: Any) -> Any:
        return array.detach().clone()


class _CuPy(ArrayKind):
    name = "CuPy"

    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy

    def locate(self, array: Any) -> tuple[int, int, Hashable]:
        memory = array.data
        return memory.device_id, memory.ptr, (array.dtype, array.shape, array.strides)

    def layout(self, array: Any) -> Layout:
        return Layout(array.dtype, array.shape, array.strides)

    def stream(self, device: int) -> int:
        handle: int = self._cupy.cuda.get_current_stream(device).ptr
        return handle

    def allocator(self, layout: Layout) -> Allocator:
        axes = range(len(layout.shape))
        outermost_first = sorted(axes, key=lambda axis: -layout.strides[axis])
        stored_shape = tuple(layout.shape[axis] for axis in outermost_first)
        back = tuple(map(outermost_first.index, axes))
        is_row_major = back == tuple(axes)

        def allocate(like: Any) -> tuple[Any, int]:
            with like.device:
                array = self._cupy.empty(stored_shape, layout.dtype)
            return array if is_row_major else array.transpose(back), array.data.ptr

        return allocate

    def copy(self, array: Any) -> Any:
        with array.device:
            return array.copy()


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
    device, address, _ = kind.locate(value)
    return Placed(kind.layout(value), 0 if device == HOST else address % VECTOR_BYTES)
