"""The weights cache, the service's lowest layer, which stores packed weights once by content.

It takes a key and a packing callback, and knows no operator.
"""

from packwell.cache.records import (
    CacheStats,
    Damage,
    Entry,
    EntryInfo,
    EntrySource,
)
from packwell.cache.weights_cache import WeightsCache

__all__ = [
    "CacheStats",
    "Damage",
    "Entry",
    "EntryInfo",
    "EntrySource",
    "WeightsCache",
]
