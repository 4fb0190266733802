"""Internal: what a chip's quantizer does to a model's tensors."""
