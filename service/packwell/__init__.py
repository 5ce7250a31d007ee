"""CPU inference that packs each weight once and shares it among operators, models and workers.

The public names are those in `__all__`, here and in `cache`, `operators`, `graph`, `store`,
`server` and `ray_serve`. Deeper modules are internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from packwell.errors import (
    AlreadyExists,
    Cancelled,
    Error,
    Forbidden,
    InvalidParameter,
    InvalidState,
    NotFound,
    Overloaded,
    StorageFull,
    TimedOut,
    TooLarge,
    Unauthorized,
    Unavailable,
    UnsupportedParameter,
)

if TYPE_CHECKING:
    from packwell.cache import WeightsCache
    from packwell.client import Client
    from packwell.models import Model
    from packwell.operators import (
        ArgmaxPooling2D,
        AveragePooling2D,
        Budget,
        Cancellation,
        Convolution2D,
        Deconvolution2D,
        FullyConnected,
        MaxPooling2D,
        ResizeBilinear2D,
        ThreadPool,
        Unpooling2D,
    )

__version__ = "0.2.0"

__all__ = [
    "AlreadyExists",
    "ArgmaxPooling2D",
    "AveragePooling2D",
    "Budget",
    "Cancellation",
    "Cancelled",
    "Client",
    "Convolution2D",
    "Deconvolution2D",
    "Error",
    "Forbidden",
    "FullyConnected",
    "InvalidParameter",
    "InvalidState",
    "MaxPooling2D",
    "Model",
    "NotFound",
    "Overloaded",
    "ResizeBilinear2D",
    "StorageFull",
    "ThreadPool",
    "TimedOut",
    "TooLarge",
    "Unauthorized",
    "Unavailable",
    "Unpooling2D",
    "UnsupportedParameter",
    "WeightsCache",
]

_MODULES = {"Client": "client", "Model": "models", "WeightsCache": "cache"}


def __getattr__(name: str) -> object:
    # Imported on first use, so that a client does not wait for the compiler to load.
    if name not in __all__:
        raise AttributeError(f"module 'packwell' has no attribute {name!r}")
    value = getattr(import_module(f"packwell.{_MODULES.get(name, 'operators')}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return __all__
