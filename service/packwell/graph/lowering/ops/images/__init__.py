"""Lowers the operations that slide a window over an image, or sample it."""
