"""Records what an import made of a file's initializers and of its PyTorch modules."""
