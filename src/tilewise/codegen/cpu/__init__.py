"""The CPU back end: a vector loop, the copies that feed it, and the walk over tiles."""
