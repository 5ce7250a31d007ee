"""The service's access rules: the two tokens, addresses beyond loopback, and other sites."""

import hmac
import ipaddress
from collections.abc import Mapping
from enum import Enum, auto

from packwell.errors import Forbidden, Unauthorized
from packwell.server.settings import Settings

# A proxy on this host connects by loopback, on behalf of anyone who can reach it.
_PROXY_HEADERS = frozenset(
    ("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip")
)


class Role(Enum):
    """What a route does. It decides the token that the route needs, and the queue it waits in."""

    OPEN = auto()
    READ = auto()
    RUN = auto()
    CHANGE = auto()


def check(role: Role, settings: Settings, headers: Mapping[str, str], peer: str | None) -> None:
    """Raise unless a request with these headers, from the address `peer`, may take `role`."""
    if role is Role.CHANGE:
        _check_site(settings, headers)
        _check_change(settings, headers, peer)
    elif role is not Role.OPEN and settings.token:
        _require_token(settings, headers)


def token_kind(settings: Settings, headers: Mapping[str, str]) -> str | None:
    """Which of the server's tokens a request bears: "admin" or "read"."""
    tokens = {"admin": settings.admin_token, "read": settings.token}
    held = (kind for kind, token in tokens.items() if _holds(headers, token))
    return next(held, None) if "authorization" in headers else None


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _check_change(settings: Settings, headers: Mapping[str, str], peer: str | None) -> None:
    # Inside another program the app cannot know the address it listens on, so the peer counts too.
    local = is_loopback(settings.host) and (peer is None or is_loopback(peer))
    proxied = not _PROXY_HEADERS.isdisjoint(headers)
    if not settings.admin_token and (proxied or not local):
        how = "through a proxy" if local else "on an address other than loopback"
        raise Forbidden(
            f"changes are forbidden {how} until PACKWELL_ADMIN_TOKEN is set on the server"
        )
    if settings.token or settings.admin_token:
        _require_token(settings, headers)
        if not _holds(headers, settings.admin_token):
            raise Forbidden("a change needs the server's PACKWELL_ADMIN_TOKEN, not PACKWELL_TOKEN")


def _check_site(settings: Settings, headers: Mapping[str, str]) -> None:
    origin, site = headers.get("origin"), headers.get("sec-fetch-site")
    authority = (origin or "").partition("://")[2].lower()
    if site is not None:  # The browser's own verdict holds behind a proxy that rewrites Host.
        foreign = site not in ("same-origin", "none")
    else:
        foreign = origin is not None and authority != headers.get("host", "").lower()
    # Any site can point its own name at 127.0.0.1, and is then of the same origin as this server.
    host = authority if authority.endswith("]") else authority.rsplit(":", 1)[0]
    rebound = origin is not None and not settings.admin_token and not is_loopback(host)
    if foreign or rebound:
        raise Forbidden("a change sent by another site's page is forbidden")


def _require_token(settings: Settings, headers: Mapping[str, str]) -> None:
    if "authorization" not in headers:
        raise Unauthorized("a token is needed: send the header 'Authorization: Bearer TOKEN'")
    if not (_holds(headers, settings.token) or _holds(headers, settings.admin_token)):
        raise Unauthorized("the bearer token is not known")


def _holds(headers: Mapping[str, str], token: str | None) -> bool:
    scheme, _, given = headers["authorization"].partition(" ")
    # A token read from a file or a Kubernetes secret often ends in a newline.
    expected = (token or "").strip().encode()
    return (
        bool(expected)
        and scheme.lower() == "bearer"
        and hmac.compare_digest(given.strip().encode("latin-1"), expected)
    )
