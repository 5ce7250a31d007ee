"""The operators of ONNX Runtime's own domain, in terms of standard ones."""
