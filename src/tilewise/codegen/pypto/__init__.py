"""Internal: a plan as the source of a PyPTO kernel."""
