"""packwell's arithmetic, below the service. The whole package is internal.

`codegen` compiles kernels and `runtime` runs them. The kernel families are `gemm`, `conv`,
`spatial` and `elementwise`.
"""
