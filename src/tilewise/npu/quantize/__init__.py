"""Internal: what a chip's quantizer does to a model's tensors.

Any graph is simulated in two runs. In the first, a `Calibration` observes each tensor. From that
and a target's scheme a `Quantizer` gives each tensor a grid, to which the second run rounds it.
"""
