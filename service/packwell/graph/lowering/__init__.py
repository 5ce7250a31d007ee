"""Lowers each node of the IR to kernel steps, or computes it in NumPy.

Each part imports only those before it: the modules of this folder (views, the builder and the
recorder), `numpy`, `ops`, `ops.images`, `ops.rare`, and last `dispatch`, which lowers any node.
"""
