"""Kernels that work row by row: normalizations and Softmax, and lists of the rows that matter."""
