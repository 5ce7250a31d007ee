"""Turns pictures into `pixel_values`, as the image processors of transformers do."""
