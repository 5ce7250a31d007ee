"""Karatsuba's method, for filters whose neighbouring windows overlap."""
