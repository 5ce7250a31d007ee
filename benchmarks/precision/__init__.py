"""Benchmarks of narrow weights: their answers, their memory and their speed."""
