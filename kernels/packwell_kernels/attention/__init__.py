"""Attention in tiles with a running softmax, and the summary of masks that lets it skip keys."""
