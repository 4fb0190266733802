"""From a model to a folder of stages, each for the NPU or for the CPU."""
