"""Internal: what a chip's quantizer does to a model's tensors.

`schemes.py` alone decides the grid of a tensor, of weights and of a bias. Whatever runs a graph
rounds to those: NumPy for a fit, onnxruntime for a whole model, and a kernel for `tilewise run`.
"""
