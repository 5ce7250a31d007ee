"""Attention in tiles with a running softmax, and the survey of masks that lets it skip keys."""
