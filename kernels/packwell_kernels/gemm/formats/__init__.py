"""Weights that are narrower than their layer's inputs: how each format is packed and multiplied."""
