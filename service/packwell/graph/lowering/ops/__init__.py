"""Lowers each family of operations to the primitives of a builder, `b`.

A function's keyword arguments are the node's attributes, so their names are part of stored graphs.
"""
