"""Holds the builders that compute in NumPy: for constants, and for nodes that have no kernel."""
