"""Find the nodes of a model that a target will not run."""
