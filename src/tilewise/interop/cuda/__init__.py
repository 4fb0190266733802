"""Calls on arrays that live on an NVIDIA GPU: CuPy's and PyTorch's."""
