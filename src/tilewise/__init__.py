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
from tilewise.runtime.kernel import kernel as kernel

_dispatch.install()

# A type checker would take a computed `__all__` for the part of it that it can read.
if not _typing.TYPE_CHECKING:
    from tilewise.runtime.functions import __all__ as _op_names

    __all__ = ["TilewiseError", "UnsupportedError", "get_num_threads", "kernel", "set_num_threads"]
    __all__ += _op_names
