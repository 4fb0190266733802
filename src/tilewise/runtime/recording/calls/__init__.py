"""Internal: the way that each call takes, and the replays that recordings leave."""
