"""`pw.Client`, which calls the HTTP API with NumPy arrays, texts and pictures.

It imports neither the compiler nor the server, so that it loads quickly.
"""

from packwell.client.client import Client

__all__ = ["Client"]
