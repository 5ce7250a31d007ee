"""A graph with its weights."""
