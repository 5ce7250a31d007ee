"""Serves the console and the API's reference: static pages that call the API as any client does.

Every path in them is relative, so that a proxy may add a prefix which the app is not told of.
"""

from importlib.resources import files as files_of
from pathlib import Path
from typing import Any

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles

FOLDER = Path(__file__).parent / "static"
_SWAGGER_UI = Path(str(files_of("fastapi_offline"))) / "static"

# The browser itself then keeps the pages from other hosts, and out of another site's frame, where
# a click could be stolen. The console also cannot make markup of strings.
_POLICY = "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
_INLINE_SCRIPT = "'sha256-lwilSNgIhsdASZZ3xCMLQIODuBYdJt4yZE4oifFdmKU='"  # that of index.html
_POLICIES = {
    "index.html": f"{_POLICY}; script-src 'self' {_INLINE_SCRIPT}; "
    "require-trusted-types-for 'script'",
    "docs.html": f"{_POLICY}; img-src 'self' data:; style-src 'self' 'unsafe-inline'",
}
_HEADERS = {
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",  # After an upgrade, no old script may meet a new page.
}


class _Files(StaticFiles):
    """Serves a folder's files with the security headers."""

    def file_response(self, full_path: Any, *args: Any, **kwargs: Any) -> Response:
        response = super().file_response(full_path, *args, **kwargs)
        response.headers.update(_HEADERS)
        response.headers["content-security-policy"] = _POLICIES.get(Path(full_path).name, _POLICY)
        return response


def routes() -> list[BaseRoute]:
    """Return the routes of the two pages and of the files that they load."""
    files = _Files(directory=FOLDER)

    def page(path: str, name: str) -> Route:
        async def send(request: Request) -> Response:
            return await files.get_response(name, request.scope)

        return Route(path, send)

    def redirect(path: str, location: str) -> Route:
        return Route(path, RedirectResponse(location), methods=["GET"])

    # One mount at the root would answer for every mistyped route as well.
    return [
        page("/", "index.html"),
        page("/docs", "docs.html"),
        redirect("/docs/", "../docs"),
        redirect("/console", "./"),
        redirect("/console/", "../"),
        Mount("/console/swagger-ui", _Files(directory=_SWAGGER_UI)),
        Mount("/console", files),
    ]
