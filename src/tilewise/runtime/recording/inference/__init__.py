"""Internal: what NumPy would give for an operation, told from its operands' types alone."""
