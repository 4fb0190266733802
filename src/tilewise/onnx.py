"""Read, run, check, rewrite and deploy ONNX models."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

from tilewise.frontends.onnx import program, steps, tensors
from tilewise.frontends.onnx.reader import Model, load

__all__ = [
    "CheckReport",
    "DeployReport",
    "LegalizeReport",
    "Model",
    "check",
    "deploy",
    "legalize",
    "load",
]

# Pickled models name their classes by these paths, wherever the code lives.
for _class in (Model, program.Program, program.AxisView, steps.Step, tensors.TensorSpec):
    _home = sys.modules[_class.__module__]
    _class.__module__ = f"{__name__}.{_home.__name__.rpartition('.')[2]}"
    sys.modules[_class.__module__] = _home

if TYPE_CHECKING:
    from tilewise.npu.advice import check
    from tilewise.npu.check.report import CheckReport
    from tilewise.npu.deploy.driver import deploy
    from tilewise.npu.deploy.report import DeployReport
    from tilewise.npu.legalize.driver import legalize
    from tilewise.npu.legalize.report import LegalizeReport
else:
    # These take time to import, and running a model needs none of them.
    _HOMES = {
        "check": "tilewise.npu.advice",
        "legalize": "tilewise.npu.legalize.driver",
        "deploy": "tilewise.npu.deploy.driver",
        "DeployReport": "tilewise.npu.deploy.report",
        "CheckReport": "tilewise.npu.check.report",
        "LegalizeReport": "tilewise.npu.legalize.report",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
