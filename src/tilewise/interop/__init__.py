"""Internal: kernels on other libraries' arrays."""
