"""The reference for float64: mpmath's functions on whole arrays, to about 80 bits.

An op's `precise` is written for mpmath, and runs unchanged on `functions` and `Extended` numbers.
Nothing here imports from `ops` or goes through the passes and the emitter.
"""
