"""PyTorch's own threads. They spin between its ops, so ours would fight them for cores."""

import ctypes

import torch

from tilewise.interop.torch import compat
from tilewise.runtime.cpu.threads import Team


def _pytorch_team() -> Team | None:
    """None where PyTorch's library is not in its package. Kernels then run on our own threads."""
    if (library := compat.cpu_library()) is None:
        return None
    parallel_for = library.torch_parallel_for
    parallel_for.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2
    return Team(
        torch.get_num_threads,
        lambda count, function, context: parallel_for(0, count, 1, function, context),
    )


PYTORCH_TEAM = _pytorch_team()
