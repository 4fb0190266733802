"""Rewrite the nodes that a target lacks: as other ops if possible, else by approximation."""
