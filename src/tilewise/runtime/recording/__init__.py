"""Internal: calling a user's function by recording it, by replaying a record, or as it is."""
