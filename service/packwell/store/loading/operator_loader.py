"""Creates a store's operators: from the tensors of a request, or from their definitions."""

import json
from collections.abc import Mapping
from functools import partial

import numpy as np

from packwell.cache import EntrySource
from packwell.operators import Operator, Source, create
from packwell.store.blobs import PendingBlobs
from packwell.store.loading.definitions import OperatorDefinition, StoredTensor


def create_operator(
    type: str,
    parameters: Mapping[str, object],
    sources: Mapping[str, Source],
    entries: EntrySource,
    target: str | None,
) -> tuple[Operator, OperatorDefinition]:
    """Create an operator, and the definition that restores it."""
    operator = create(type, sources, parameters, cache=entries, target=target)
    as_stored = json.loads(json.dumps(dict(operator.parameters)))
    return operator, OperatorDefinition(type, as_stored, stored_tensors(sources))


def restore_operator(
    definition: OperatorDefinition, blobs: PendingBlobs, entries: EntrySource, target: str | None
) -> Operator:
    """Create a stored operator. Its tensors are read only if they must be packed."""
    sources = {
        name: Source(shape, np.dtype(dtype), digest, partial(blobs.load, digest))
        for name, (digest, shape, dtype) in definition.tensors.items()
    }
    return create(definition.type, sources, definition.parameters, cache=entries, target=target)


def stored_tensors(sources: Mapping[str, Source]) -> dict[str, StoredTensor]:
    return {name: StoredTensor.of(source) for name, source in sources.items()}
