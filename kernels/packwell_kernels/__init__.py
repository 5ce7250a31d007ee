"""The arithmetic of packwell: CPU targets, code generation, packing and the thread pool."""
