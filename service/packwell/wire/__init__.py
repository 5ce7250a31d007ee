"""Encodes and decodes tensors, errors and protobuf messages, for the server and the client."""
