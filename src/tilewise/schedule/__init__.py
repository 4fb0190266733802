"""Internal: a graph and its shapes to stages, for any device; layouts and overlap."""
