"""Benchmarks whole models, in this process."""
