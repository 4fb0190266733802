"""Triton source, for GPUs and for Ascend."""
