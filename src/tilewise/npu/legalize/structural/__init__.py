"""Exact rewrites of what is not element-wise: recurrence, indexing, windows, ranks and masks."""
