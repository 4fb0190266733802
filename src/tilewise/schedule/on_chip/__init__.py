"""Internal: planning tiles for on-chip memory."""
