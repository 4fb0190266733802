"""Kernels as text and as files: assembly, PTX, an object with its C header, or PyPTO source."""
