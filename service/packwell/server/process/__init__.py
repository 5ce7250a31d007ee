"""Starts a server's processes, and replaces those that die."""
