"""Benchmarks single operators, in this process."""
