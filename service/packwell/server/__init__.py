"""The server, on top of the store. `create_app(Settings(...))` makes one worker as an ASGI app.

`worker.Worker` holds the parts that do the work: `access`, `inference` and `management`. The
transports, `http` and `grpc`, only translate for them, and `process` runs a server's workers.
"""

from typing import TYPE_CHECKING

from packwell.server.settings import Settings

if TYPE_CHECKING:
    from packwell.server.http.app import create_app

__all__ = ["Settings", "create_app"]


def __getattr__(name: str) -> object:
    # The app is imported on first use, since even `packwell --help` reads Settings.
    if name != "create_app":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from packwell.server.http.app import create_app

    return create_app
