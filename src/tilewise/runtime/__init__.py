"""Internal: arrays in, signatures to compiled code, and threads."""
