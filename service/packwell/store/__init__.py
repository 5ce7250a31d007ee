"""The store, between the server and the models: names, source weights and caches, on disk."""

from packwell.progress import Progress
from packwell.store.caches import Caches
from packwell.store.maintenance import Packed, Problem, pack, verify
from packwell.store.records import (
    DEFAULT_CACHE,
    EntryUse,
    Registered,
    Registration,
    Scanned,
    Servable,
    check_name,
)
from packwell.store.store import Store

__all__ = [
    "DEFAULT_CACHE",
    "Caches",
    "EntryUse",
    "Packed",
    "Problem",
    "Progress",
    "Registered",
    "Registration",
    "Scanned",
    "Servable",
    "Store",
    "check_name",
    "pack",
    "verify",
]
