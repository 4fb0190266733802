"""Internal: Python functions, PyTorch graphs and ONNX models to graphs of ops."""
