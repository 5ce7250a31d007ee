"""Pooling, unpooling and resizing. Each treats channels alike, so vectors span the channels."""
