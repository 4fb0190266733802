"""Internal: the one ONNX loader, on onnx-ir, and its nodes as ops."""
