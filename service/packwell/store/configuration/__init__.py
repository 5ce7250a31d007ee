"""Reads a model's Triton configuration, and fits it to the model's tensors."""
