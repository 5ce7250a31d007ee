"""The HTTP transport. It translates requests into calls of `InferenceService`, and back."""
