"""Internal: measures each op's error against references that share no code with it."""
