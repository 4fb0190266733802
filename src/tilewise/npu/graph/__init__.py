"""Read and change ONNX graphs, whatever the target."""
