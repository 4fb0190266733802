"""Check the model that was chosen, and word what a user should know of it."""
