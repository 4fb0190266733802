"""PyTorch's own threads. They spin between its ops, so ours would fight them for cores."""

import ctypes

import torch

from tilewise.frameworks.torch import compat
from tilewise.runtime.cpu.threads import Team

_parallel_for = compat.cpu_library().torch_parallel_for
_parallel_for.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2

PYTORCH_TEAM = Team(
    torch.get_num_threads,
    lambda count, function, context: _parallel_for(0, count, 1, function, context),
)
