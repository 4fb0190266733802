"""Internal: whether a model runs on an NPU, and rewriting it so that it does."""
