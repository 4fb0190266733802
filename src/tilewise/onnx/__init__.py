"""Read, run, check and rewrite ONNX models."""

from tilewise.onnx.reader import load

__all__ = ["load"]
