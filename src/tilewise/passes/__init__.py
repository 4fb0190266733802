"""Internal: pure functions from graph to graph."""
