"""Benchmarks real servers over loopback, and what their requests cost."""
