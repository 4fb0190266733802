"""Internal: primitives to code. Nothing here knows a math op by name."""
