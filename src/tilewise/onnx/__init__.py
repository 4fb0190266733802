"""Read, run, check and rewrite ONNX models."""

from importlib import import_module
from typing import TYPE_CHECKING

from tilewise.onnx.reader import load

__all__ = ["check", "legalize", "load"]

if TYPE_CHECKING:
    from tilewise.npu.advice import check
    from tilewise.npu.legalize.driver import legalize
else:
    # These are built on this package, so they can't be imported while it loads.
    _HOMES = {"check": "tilewise.npu.advice", "legalize": "tilewise.npu.legalize.driver"}

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
