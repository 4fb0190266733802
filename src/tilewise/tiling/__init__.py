"""Internal: cutting index spaces into tiles, and planning tiles for on-chip memory."""
