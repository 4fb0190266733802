"""Find the groups of nodes that exporters write for one op."""
