"""Internal: kernels as text that any later release reads."""
