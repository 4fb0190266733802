"""Rewrite an element-wise node by an identity."""
