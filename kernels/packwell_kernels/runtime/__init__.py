"""Runs compiled kernels: steps and programs as data, and the thread pool that executes them."""
