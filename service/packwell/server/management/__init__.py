"""Brings a worker's models into service at start, and describes and changes them afterwards."""
