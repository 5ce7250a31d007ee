"""Defines the protobuf messages of Triton's model configuration and of its gRPC service."""
