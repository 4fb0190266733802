"""Tilewise: a compiler for element-wise tensor math.

The names in `__all__`, here and in `tilewise.onnx`, are public. All else is internal.
"""

import typing as _typing

from tilewise._errors import TilewiseError as TilewiseError
from tilewise._errors import UnsupportedError as UnsupportedError
from tilewise.frameworks import dispatch as _dispatch
from tilewise.runtime.cpu.threads import get_num_threads as get_num_threads
from tilewise.runtime.cpu.threads import set_num_threads as set_num_threads
from tilewise.runtime.functions import *  # noqa: F403
from tilewise.runtime.kernel import Kernel as Kernel
from tilewise.runtime.kernel import kernel as kernel

_dispatch.install()

__version__ = "0.1.0"

# A type checker would take a computed `__all__` for the part of it that it can read.
if _typing.TYPE_CHECKING:
    from tilewise.runtime.plan import Plan as Plan
else:
    from tilewise.runtime.functions import __all__ as _op_names

    __all__ = ["TilewiseError", "UnsupportedError", "get_num_threads", "kernel", "set_num_threads"]
    __all__ += ["Kernel", "Plan", *_op_names]

    # The planner takes time to import, and few programs need it.
    def __getattr__(name: str) -> object:
        if name != "Plan":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from tilewise.runtime.plan import Plan

        return Plan

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
