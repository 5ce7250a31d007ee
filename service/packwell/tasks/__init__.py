"""Takes texts or pictures to a model, and makes embeddings, labels and ranks of its outputs."""

from packwell.tasks.pipeline import Encoder

__all__ = ["Encoder"]
