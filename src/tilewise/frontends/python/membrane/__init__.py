"""Internal: running a user's function so that all it does to the world outside it is seen."""
