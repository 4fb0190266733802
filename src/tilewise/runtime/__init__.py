"""Internal: kernels and the op functions, and running a schedule on each kind of device."""
