"""Internal: each use of an array's proxy, as a pending value or as a step in NumPy."""
