"""Judge a model's outputs against those of the original in float."""
