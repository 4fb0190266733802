"""`torch.compile(backend="tilewise")`: graphs of ATen ops, with what we can fuse as kernels."""
