"""Build and simulate models with the vendors' own compilers, with no chip attached."""
