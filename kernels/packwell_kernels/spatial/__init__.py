"""Operators that treat each channel alone. Memory bounds them, so vectors span the channels."""
