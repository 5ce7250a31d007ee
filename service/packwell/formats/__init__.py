"""The file formats. Each folder reads its files into a graph, or into named tensors.

A client needs a few of these modules, so no `__init__` here may import the compiler.
"""
