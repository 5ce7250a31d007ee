"""Translates the protocol's gRPC calls for a `Worker`, as `http` does.

It speaks HTTP/2 itself. grpcio's server takes in a whole message before its size can be seen, and
can neither reset a stream nor close a connection, so no limit could hold for what it keeps.
"""
