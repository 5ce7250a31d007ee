"""Serves the routes that take texts and pictures, with a module for each API that they follow."""
