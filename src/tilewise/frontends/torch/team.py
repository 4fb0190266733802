"""PyTorch's own threads. They spin between its ops, so ours would fight them for cores."""

import ctypes

import torch

from tilewise.interop.torch import compat
from tilewise.runtime.cpu.threads import OWN_THREADS, Threads, borrowed_threads


def _pytorch_threads() -> Threads:
    """Our own where PyTorch's library is not in its package."""
    if (library := compat.cpu_library()) is None:
        return OWN_THREADS
    parallel_for = ctypes.cast(library.torch_parallel_for, ctypes.c_void_p).value
    return borrowed_threads(torch.get_num_threads, parallel_for or 0)


PYTORCH_THREADS = _pytorch_threads()
