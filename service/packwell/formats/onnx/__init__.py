"""The first stage of loading a model: an ONNX file becomes a graph of `ir` nodes.

Only this package imports `onnx`, which is slow to load. Its `protobuf` module does not.
"""
