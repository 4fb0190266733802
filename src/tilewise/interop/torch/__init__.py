"""Calls on PyTorch tensors. But for `compat`, imported only once a tensor has been seen."""
