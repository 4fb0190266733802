"""Rewrite the nodes that a target lacks: exactly where possible, else by approximation."""
