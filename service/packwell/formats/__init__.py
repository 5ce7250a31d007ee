"""The file formats: each folder reads its files into a graph, or into named tensors."""
