"""Times merged runs through HTTP, on the 12-layer MiniLM."""
