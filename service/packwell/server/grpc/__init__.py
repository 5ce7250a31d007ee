"""The protocol's gRPC service. Like `http`, it only translates for `InferenceService`."""
