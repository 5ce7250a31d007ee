"""Keeps the store in agreement with a model repository: the folder of `--models`."""
