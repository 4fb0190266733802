"""The building blocks of expansions."""
