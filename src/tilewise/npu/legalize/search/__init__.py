"""Choose among the proposed rewrites, by simulating the whole model."""
