"""Internal: a Python loop's body, recorded once and then repeated."""
