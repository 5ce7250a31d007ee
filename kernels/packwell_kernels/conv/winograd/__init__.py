"""Winograd's method, which computes small dense filters with fewer multiplies."""
