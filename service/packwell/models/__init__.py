"""A graph with its weights: loading it into a cache, sharing its import, and adapting it.

A serialized graph becomes a `Checkpoint`, which is an `Architecture` with the sources of its
weights. Looking those up in a cache makes a `Model`.
"""

from packwell.models.model import Model

__all__ = ["Model"]
