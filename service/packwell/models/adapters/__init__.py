"""Applies LoRA adapters to a base."""
