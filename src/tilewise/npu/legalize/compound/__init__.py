"""Functions of several tensors or of whole rows, each rewritten as a whole."""
