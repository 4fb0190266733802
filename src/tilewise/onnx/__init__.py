"""Read, run, check and rewrite ONNX models."""
