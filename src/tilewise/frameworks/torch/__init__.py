"""Calls on PyTorch tensors. Imported only once a tensor has been seen."""
