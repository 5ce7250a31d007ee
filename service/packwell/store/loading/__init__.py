"""Builds operators and models: from what was sent, and from what is stored."""
