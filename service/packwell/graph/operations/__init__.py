"""Defines what the IR's operations and attributes mean, for importers, passes and lowering."""
