"""Former names."""

from tilewise.onnx.operators import TensorLike as Operand
from tilewise.onnx.operators import apply_step, convert, is_elementwise

__all__ = ["Operand", "apply_step", "convert", "is_elementwise"]
