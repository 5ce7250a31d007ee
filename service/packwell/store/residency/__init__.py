"""Decides which operators and models are in memory."""
