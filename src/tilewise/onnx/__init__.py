"""Read, run, check and rewrite ONNX models."""

from importlib import import_module
from typing import TYPE_CHECKING

from tilewise.onnx.reader import Model, load

__all__ = ["CheckReport", "LegalizeReport", "Model", "check", "legalize", "load"]

if TYPE_CHECKING:
    from tilewise.npu.advice import check
    from tilewise.npu.check.report import CheckReport
    from tilewise.npu.legalize.driver import legalize
    from tilewise.npu.legalize.report import LegalizeReport
else:
    # These are built on this package, so they can't be imported while it loads.
    _HOMES = {
        "check": "tilewise.npu.advice",
        "legalize": "tilewise.npu.legalize.driver",
        "CheckReport": "tilewise.npu.check.report",
        "LegalizeReport": "tilewise.npu.legalize.report",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
