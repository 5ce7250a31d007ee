"""Lowers each operation of the IR to the primitives of a builder."""
