"""Internal: Python and NumPy code to a graph of ops."""
