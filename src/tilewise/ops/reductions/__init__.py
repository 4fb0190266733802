"""Ops that combine the elements along axes: statistics, softmax and the norms."""
