"""Stand-ins for the CUDA driver and CuPy: device memory is host memory, kernels are emulated."""

import ctypes
import enum
import functools
import sys
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from tests.gpu_emulation import EmulatedKernel
from tilewise.codegen.cuda import ptx
from tilewise.runtime import graph_kernel
from tilewise.runtime.cuda import driver

Status = enum.IntEnum(
    "Status",
    {
        "CUDA_SUCCESS": 0,
        "CUDA_ERROR_INVALID_VALUE": 1,
        "CUDA_ERROR_OUT_OF_MEMORY": 2,
        "CUDA_ERROR_NO_DEVICE": 100,
    },
)
_FIRST_CONTEXT = 0x1000
_emulated = functools.cache(EmulatedKernel)


class Launched(NamedTuple):
    device: int
    stream: int
    blocks: int
    ptx: str


def _driver_function(method):
    """As in cuda-bindings, a function returns a tuple: its status, then any result."""

    @functools.wraps(method)
    def function(self, *arguments):
        self.calls.append(method.__name__)
        if status := self.failures.get(method.__name__):
            return (status, None) if method.__name__ in self.WITH_RESULT else (status,)
        result = method(self, *arguments)
        return (Status.CUDA_SUCCESS,) if result is None else (Status.CUDA_SUCCESS, result)

    return function


class FakeDriver:
    """It has no function that synchronizes, so a call to one fails the test."""

    WITH_RESULT = ("cuCtxGetCurrent", "cuMemAlloc")
    CUjit_option = SimpleNamespace(CU_JIT_ERROR_LOG_BUFFER=5, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES=6)

    def __init__(self):
        self.calls = []
        self.failures = {}
        self.launches = []
        self.context_stack = []
        self.memory = {}
        self.ir_by_ptx = {}
        self.runs_last_block_only = False

    @_driver_function
    def cuInit(self, flags):
        assert flags == 0

    @_driver_function
    def cuDeviceGet(self, ordinal):
        return ordinal

    @_driver_function
    def cuDevicePrimaryCtxRetain(self, device):
        return _FIRST_CONTEXT + device

    @_driver_function
    def cuCtxGetCurrent(self):
        return self.context_stack[-1] if self.context_stack else 0

    @_driver_function
    def cuCtxPushCurrent(self, context):
        self.context_stack.append(context)

    @_driver_function
    def cuCtxPopCurrent(self):
        return self.context_stack.pop()

    @_driver_function
    def cuModuleLoadDataEx(self, image, count, options, values):
        assert count == len(options) == len(values)
        assert image.endswith(b"\0")
        return SimpleNamespace(context=self.context_stack[-1], ptx=image[:-1].decode())

    @_driver_function
    def cuModuleGetFunction(self, module, name):
        assert f".entry {name.decode()}(" in module.ptx
        return module, _emulated(self.ir_by_ptx[module.ptx], name.decode())

    @_driver_function
    def cuLaunchKernel(self, function, *arguments):
        module, kernel = function
        blocks, grid_y, grid_z, threads, block_y, block_z, shared, stream, pointers, extra = (
            arguments
        )
        assert module.context == self.context_stack[-1]
        assert 0 < blocks < 2**31
        assert (grid_y, grid_z, block_y, block_z, shared, extra) == (1, 1, 1, 1, 0, 0)
        address = ctypes.c_void_p.from_buffer(pointers).value
        parameters = ctypes.string_at(address, kernel.parameter_bytes)
        kernel.launch(parameters, blocks, threads, last_only=self.runs_last_block_only)
        self.launches.append(Launched(module.context - _FIRST_CONTEXT, stream, blocks, module.ptx))

    @_driver_function
    def cuMemAlloc(self, size):
        assert size > 0 and self.context_stack
        block = aligned_bytes(size)
        self.memory[block.ctypes.data] = block
        return block.ctypes.data

    @_driver_function
    def cuMemFree(self, address):
        del self.memory[address]

    @_driver_function
    def cuMemcpyHtoD(self, device, host, size):
        assert size <= self.memory[device].size
        ctypes.memmove(device, host, size)

    @_driver_function
    def cuMemcpyDtoH(self, host, device, size):
        assert size <= self.memory[device].size
        ctypes.memmove(host, device, size)


def aligned_bytes(size):
    """Aligned as device memory is, and filled so that an element left unwritten shows."""
    spare = np.full(size + 256, 0xA5, np.uint8)
    return spare[-spare.ctypes.data % 256 :][:size]


class _CuPyDevice:
    entered = (0,)

    def __init__(self, number):
        self.id = number

    def __enter__(self):
        _CuPyDevice.entered += (self.id,)

    def __exit__(self, *error):
        _CuPyDevice.entered = _CuPyDevice.entered[:-1]


class _MemoryPointer:
    def __init__(self, owner, ptr, device_id):
        self.owner, self.ptr, self.device_id = owner, ptr, device_id

    def __add__(self, offset):
        return _MemoryPointer(self.owner, self.ptr + offset, self.device_id)


class CuPyArray:
    """A view of `host`, which the test looks at in place of copying back."""

    def __init__(self, *given):
        """Of (a host array, its device), or as CuPy's: of (shape, dtype, memptr, strides)."""
        if type(given[0]) is tuple:
            shape, dtype, memory, strides = given
            first = (ctypes.c_char * dtype.itemsize).from_address(memory.ptr)
            first.owner = memory.owner
            given = as_strided(np.frombuffer(first, dtype), shape, strides), memory.device_id
        host, device = (*given, 0)[:2]
        self.host, self.device = host, _CuPyDevice(device)
        self.dtype, self.shape, self.strides = host.dtype, host.shape, host.strides
        self.data = _MemoryPointer(host, host.ctypes.data, device)

    def __getitem__(self, index):
        return CuPyArray(self.host[index], self.device.id)

    def item(self):
        return self.host.item()

    def transpose(self, axes):
        return CuPyArray(self.host.transpose(axes), self.device.id)

    def copy(self):
        return to_gpu(self.host, self.device.id)


def _empty(shape, dtype):
    block = aligned_bytes(int(np.prod(shape)) * dtype.itemsize)
    return CuPyArray(block.view(dtype).reshape(shape), _CuPyDevice.entered[-1])


def to_gpu(array, device=0):
    with _CuPyDevice(device):
        copy = _empty(array.shape, array.dtype)
    copy.host[...] = array
    return copy


def cupy_stream(device):
    return 0x500 + device


_CUPY = SimpleNamespace(
    ndarray=CuPyArray,
    empty=_empty,
    cuda=SimpleNamespace(
        get_current_stream=lambda device: SimpleNamespace(ptr=cupy_stream(device))
    ),
)


def _forget_devices():
    driver.open_device.cache_clear()
    for kernel in list(graph_kernel._by_token.values()):
        if isinstance(kernel, graph_kernel.GraphKernel):
            entries = graph_kernel.call_cache(kernel)._entries
            for key in [key for key in entries if key[0] == "cuda"]:
                del entries[key]


@pytest.fixture
def gpu(monkeypatch):
    """The fake driver, in place of cuda-bindings, with the fake CuPy imported."""
    fake, to_assembly = FakeDriver(), ptx.assembly

    def remembering(ir, machine):
        text = to_assembly(ir, machine)
        fake.ir_by_ptx[text] = ir
        return text

    monkeypatch.setattr(ptx, "assembly", remembering)
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", fake)
    monkeypatch.setitem(sys.modules, "cupy", _CUPY)
    _forget_devices()
    yield fake
    _forget_devices()
