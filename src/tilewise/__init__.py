"""Tilewise: a compiler for element-wise tensor math.

The names in `__all__`, here and in `tilewise.onnx`, are public. All else is internal.
"""

from tilewise._errors import TilewiseError, UnsupportedError
from tilewise.runtime import functions as _functions
from tilewise.runtime.functions import *  # noqa: F403
from tilewise.runtime.kernel import kernel
from tilewise.runtime.threads import get_num_threads, set_num_threads

__all__ = ["TilewiseError", "UnsupportedError", "get_num_threads", "kernel", "set_num_threads"]
__all__ += _functions.__all__
