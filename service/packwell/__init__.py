"""CPU inference that packs each weight once and shares it among operators, models and workers.

Public is what the user docs show: these names, and a few of `packwell.store`, `packwell.server` and
`packwell.ray_serve`. Any other name, argument or attribute may change in any release.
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
    OutcomeUnknown,
    Overloaded,
    RateLimited,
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
    from packwell.tasks import Encoder

__version__ = "0.3.0"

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
    "Encoder",
    "Error",
    "Forbidden",
    "FullyConnected",
    "InvalidParameter",
    "InvalidState",
    "MaxPooling2D",
    "Model",
    "NotFound",
    "OutcomeUnknown",
    "Overloaded",
    "RateLimited",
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

# The other classes come from `operators`.
_MODULES = {"Client": "client", "Encoder": "tasks", "Model": "models", "WeightsCache": "cache"}


def __getattr__(name: str) -> object:
    """Import a class on its first use, so that a client does not wait for the compiler."""
    if name not in __all__:
        raise AttributeError(f"module 'packwell' has no attribute {name!r}")
    value = getattr(import_module(f"packwell.{_MODULES.get(name, 'operators')}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return __all__
