"""Imports ONNX files into the IR, and cuts them into the parts that a store keeps.

Only this folder imports the `onnx` package, which is slow to load. `reader`, `parts` and
`stored_file` load without it.
"""
