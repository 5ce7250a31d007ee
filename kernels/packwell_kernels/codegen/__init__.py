"""The bottom layer of the kernels: it turns Python that emits vector IR into machine code."""
