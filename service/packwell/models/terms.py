"""Packs an adapter's terms into one cache entry, and lists them for a run's table."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from blake3 import blake3

from packwell.cache.records import Request
from packwell.formats.peft.terms import TermSource
from packwell_kernels.gemm.adapter_table import LAYOUT, Group, Term, adapter_table
from packwell_kernels.runtime.program import address_of

_LEAST_MOST_RANK = 64  # So all the usual adapters share one plan.


class TermSources(NamedTuple):
    """An adapter's terms, and their cache key. They are one entry, since each takes a mapping."""

    terms: Sequence[TermSource]
    key: str

    @classmethod
    def of(cls, terms: Sequence[TermSource], key: str | None = None) -> "TermSources":
        """Read the terms to hash them, unless an earlier load has found their `key`."""
        if not key:
            digest = blake3(b"lora")
            for _, shape, read in terms:
                for array in (np.array([shape.rank, shape.inputs, shape.outputs]), *read()):
                    digest.update(array.reshape(-1).view(np.uint8).data)
            key = digest.hexdigest()
        return cls(terms, key)

    def narrowed(self) -> "TermSources":
        """Return them with their factors in bf16, under a key of their own."""
        terms = [term._replace(shape=term.shape._replace(is_narrow=True)) for term in self.terms]
        return TermSources(terms, blake3(f"{self.key} bf16".encode()).hexdigest())

    def request(self) -> Request:
        def pack(packed: np.ndarray) -> None:
            for term, offset in self.with_offsets():
                term.shape.pack(term.read(), packed[offset:])

        nbytes = sum(term.shape.nbytes for term in self.terms)
        return Request(self.key, LAYOUT, nbytes, pack, "the adapter's factors")

    def with_offsets(self) -> Iterator[tuple[TermSource, int]]:
        offset = 0
        for term in self.terms:
            yield term, offset
            offset += term.shape.nbytes


class PackedTerms:
    """An adapter's terms as the kernels find them: `by_slot` has a `Term` for each of `slots`."""

    def __init__(self, sources: TermSources, packed: np.ndarray, slots: int) -> None:
        self._packed = packed  # The terms hold only its addresses.
        self.by_slot = np.zeros((slots, len(Term._fields)), np.int64)
        for (slot, shape, _), offset in sources.with_offsets():
            self.by_slot[slot] = shape.term(address_of(packed) + offset)
        self.address = address_of(self.by_slot)
        rank = max(term.shape.rank for term in sources.terms)
        self.most_rank = max(_LEAST_MOST_RANK, 1 << (rank - 1).bit_length())
        """The power of two up to which its plans take ranks."""
        self.shifts_norms = any(not term.shape.inputs for term in sources.terms)
        self.table = adapter_table([Group(0, 0, self.address)], tokens=1, sequences=1)
        """The table of a run in which every row has this adapter."""

    def key(self, slots: np.ndarray) -> bytes:
        """Return bytes that are equal for equal terms at these slots, and empty for no terms."""
        terms = self.by_slot[slots]
        return blake3(terms.tobytes()).digest(16) if terms.any() else b""
