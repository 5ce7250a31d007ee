"""Keeps tenants apart: their keys, what each of them holds, and what each has used."""
