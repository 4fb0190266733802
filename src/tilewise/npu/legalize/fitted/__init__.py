"""Rewrite a chain of element-wise nodes by an approximation."""
