"""The server, on top of the store. `create_app(Settings(...))` is an ASGI app, and `serve` runs it.

`inference_service` does the work, and `http` translates for it.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from packwell.server.settings import Settings

if TYPE_CHECKING:
    from packwell.server.http.app import create_app
    from packwell.server.process.launch import serve

__all__ = ["Settings", "create_app", "serve"]

_MODULES = {"create_app": "http.app", "serve": "launch"}


def __getattr__(name: str) -> object:
    # Imported on first use: the command line reads Settings even for `packwell --help`.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
