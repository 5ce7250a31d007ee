"""Dense convolutions as matrix products: the indirect GEMM and what is built on it."""
