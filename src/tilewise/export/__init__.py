"""Internal: a kernel as files for another toolchain: a C object and its header, or PyPTO."""
