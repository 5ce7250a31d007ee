"""Registers, loads and describes models and operators, and manages the caches."""
