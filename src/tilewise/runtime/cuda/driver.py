"""The CUDA driver, through NVIDIA's cuda-bindings. Every return code is checked."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

from tilewise._errors import TilewiseError, UnsupportedError
from tilewise.codegen.cuda.ptx import entry_name, ptx_source
from tilewise.codegen.cuda.simt import THREADS, Variant
from tilewise.codegen.cuda.tile_variant import TileVariant

# PyTorch and CuPy call this stream 0, which an environment variable of cuda-bindings can redefine.
LEGACY_STREAM = 1

# Room for the first few dozen errors.
_LOG_BYTES = 4096

_ADVICE = {
    "CUDA_ERROR_OUT_OF_MEMORY": "Free some GPU memory, or use smaller arrays.",
    "CUDA_ERROR_INVALID_PTX": "Tilewise needs compute capability 7.5 or later.",
}
_GENERAL_ADVICE = "Earlier work on the GPU may be the cause: set CUDA_LAUNCH_BLOCKING=1 to find it."


def _start_driver() -> Any:
    try:
        api = import_module("cuda.bindings.driver")
    except ImportError:
        raise UnsupportedError(
            "Running on a GPU needs NVIDIA's Python packages. Install Tilewise with its cuda "
            "extra (pip install '.[cuda]' in its checkout), or pip install cuda-bindings."
        ) from None
    try:
        [status] = api.cuInit(0)
    except RuntimeError as error:
        raise UnsupportedError(
            "No NVIDIA driver was found. Install one, so that nvidia-smi lists your GPU, or run "
            "on the CPU, which gives the same bits."
        ) from error
    if status != 0:
        raise UnsupportedError(
            f"The NVIDIA driver has no GPU to offer ({status.name}). Check nvidia-smi and "
            "CUDA_VISIBLE_DEVICES, or run on the CPU, which gives the same bits."
        )
    return api


def _failure(call: str, status: Any) -> TilewiseError:
    advice = _ADVICE.get(status.name, _GENERAL_ADVICE)
    return TilewiseError(f"CUDA's {call} failed with {status.name}. {advice}")


class Device:
    """One GPU's primary context, which is the one that PyTorch and CuPy use."""

    def __init__(self, ordinal: int) -> None:
        self._api = _start_driver()
        self._context = self.call("cuDevicePrimaryCtxRetain", self.call("cuDeviceGet", ordinal))
        self._context_address = int(self._context)
        # Modules stay loaded: a queued launch or a captured CUDA graph may still need one.
        self._functions: dict[Variant | TileVariant, Any] = {}

    def call(self, name: str, *arguments: Any) -> Any:
        """A driver function's result, if it has one."""
        status, *results = getattr(self._api, name)(*arguments)
        if status != 0:
            raise _failure(name, status)
        return results[0] if results else None

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make this the thread's device, and then put back whichever was."""
        self.call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self.call("cuCtxPopCurrent")

    def function(self, variant: Variant | TileVariant) -> Any:
        if variant not in self._functions:
            with self.current():
                module = self._load(ptx_source([variant]))
                function = self.call("cuModuleGetFunction", module, entry_name(0).encode())
            self._functions[variant] = function
        return self._functions[variant]

    def _load(self, ptx: str) -> Any:
        log, option = bytearray(_LOG_BYTES), self._api.CUjit_option
        options = [option.CU_JIT_ERROR_LOG_BUFFER, option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        try:
            image = ptx.encode() + b"\0"
            return self.call("cuModuleLoadDataEx", image, len(options), options, [log, len(log)])
        except TilewiseError as error:
            text = log.partition(b"\0")[0].decode(errors="replace").strip()
            raise TilewiseError(f"{error} The JIT log: {text or 'empty'}") from None

    def launch(self, function: Any, blocks: int, stream: int, parameters: bytes) -> None:
        """Queue a kernel. Every call comes through here, so it does not go through `call`."""
        api = self._api
        status, context = api.cuCtxGetCurrent()
        if status != 0:
            raise _failure("cuCtxGetCurrent", status)
        if int(context) != self._context_address:
            with self.current():
                return self.launch(function, blocks, stream, parameters)
        # The driver wants an array of pointers to the parameters, and there is one parameter.
        pointers = ctypes.c_char_p(parameters)
        [status] = api.cuLaunchKernel(
            function, blocks, 1, 1, THREADS, 1, 1, 0, stream or LEGACY_STREAM, pointers, 0
        )
        if status != 0:
            raise _failure("cuLaunchKernel", status)


open_device = cache(Device)
