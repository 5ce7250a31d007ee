"""Lowers the families of operations that NumPy computes. The plan knows each one's output size."""
