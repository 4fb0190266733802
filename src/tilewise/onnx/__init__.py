"""Read, run, check and rewrite ONNX models."""

from tilewise.onnx.checking.check import check
from tilewise.onnx.legalizing.driver import legalize
from tilewise.onnx.reader import load

__all__ = ["check", "legalize", "load"]
