"""Internal: dtypes, interned nodes, graphs and their printer."""
