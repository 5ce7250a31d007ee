"""The registry of names and versions, in SQLite."""
