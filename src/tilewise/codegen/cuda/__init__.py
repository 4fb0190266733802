"""The CUDA back end: a grid-stride loop around the shared emitter, as PTX."""
