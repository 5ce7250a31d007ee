"""Takes texts or pictures to a model, and makes embeddings, labels and ranks of its outputs."""

from packwell.tasks.encoder import Encoder

__all__ = ["Encoder"]
