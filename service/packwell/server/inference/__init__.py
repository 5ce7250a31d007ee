"""Runs inference requests: `service` queues them, and `execution` computes their outputs."""
