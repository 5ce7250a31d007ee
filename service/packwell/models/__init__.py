"""A graph with its weights: loading it into a cache, sharing its import, and adapting it."""

from packwell.models.model import Model

__all__ = ["Model"]
