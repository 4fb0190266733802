"""Tilewise: a compiler for element-wise tensor math."""

from tilewise._errors import TilewiseError, UnsupportedError

__all__ = ["TilewiseError", "UnsupportedError"]
