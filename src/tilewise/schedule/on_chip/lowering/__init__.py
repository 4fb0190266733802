"""Internal: a graph of ops becomes a tile program in the ops that a chip has."""
