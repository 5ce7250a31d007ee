"""Queues inference requests, and runs them."""
