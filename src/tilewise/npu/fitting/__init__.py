"""Approximations of unary functions that survive quantization."""
