"""A model as a graph of operations, whichever file it came from.

`ir` is the graph, and `operations` says what its nodes mean. `passes` simplify it, `lowering` turns
its nodes into kernel steps, and `plan` lays out their memory and runs them.
"""
