"""Sets up the runtimes and the servers that packwell is timed against."""
