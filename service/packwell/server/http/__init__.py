"""Translates HTTP requests into calls on a `Worker`, and their results into responses."""
