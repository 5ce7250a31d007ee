"""Does the command line's work on a whole store."""
