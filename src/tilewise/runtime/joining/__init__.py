"""Several calls as one native entry."""
