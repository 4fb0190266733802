"""Tilewise: a compiler for the math between the matrix multiplies.

The names in `__all__`, here and in `tilewise.onnx`, are public, and so are `sum`, `max`, `min`,
`any` and `all`. All else is internal.
"""

import typing as _typing

from tilewise._errors import TilewiseError as TilewiseError
from tilewise._errors import UnsupportedError as UnsupportedError
from tilewise.interop import dispatch as _dispatch
from tilewise.runtime.cpu.threads import get_num_threads as get_num_threads
from tilewise.runtime.cpu.threads import set_num_threads as set_num_threads
from tilewise.runtime.functions import *  # noqa: F403
from tilewise.runtime.kernel import Kernel as Kernel
from tilewise.runtime.kernel import kernel as kernel
from tilewise.runtime.reductions import all as all
from tilewise.runtime.reductions import any as any
from tilewise.runtime.reductions import argmax as argmax
from tilewise.runtime.reductions import argmin as argmin
from tilewise.runtime.reductions import layer_norm as layer_norm
from tilewise.runtime.reductions import log_softmax as log_softmax
from tilewise.runtime.reductions import logsumexp as logsumexp
from tilewise.runtime.reductions import max as max
from tilewise.runtime.reductions import mean as mean
from tilewise.runtime.reductions import min as min
from tilewise.runtime.reductions import prod as prod
from tilewise.runtime.reductions import rms_norm as rms_norm
from tilewise.runtime.reductions import softmax as softmax
from tilewise.runtime.reductions import std as std
from tilewise.runtime.reductions import sum as sum
from tilewise.runtime.reductions import var as var

_dispatch.install()

__version__ = "0.1.0"

# A type checker would take a computed `__all__` for the part of it that it can read.
if _typing.TYPE_CHECKING:
    from tilewise.runtime.plan import Plan as Plan
else:
    from tilewise.runtime.functions import __all__ as _op_names
    from tilewise.runtime.reductions import STARRED as _along_names

    __all__ = ["TilewiseError", "UnsupportedError", "get_num_threads", "kernel", "set_num_threads"]
    __all__ += ["Kernel", "Plan", *_op_names, *_along_names]

    # The planner takes time to import, and few programs need it.
    def __getattr__(name: str) -> object:
        if name != "Plan":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from tilewise.runtime.plan import Plan

        return Plan

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
