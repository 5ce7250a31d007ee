"""Convolutions and deconvolutions: indirect GEMM and Winograd on `gemm`, and depthwise."""
