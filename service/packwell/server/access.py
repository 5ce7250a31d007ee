"""The service's access rules: the two tokens, addresses beyond loopback, and other sites."""

import hmac
import ipaddress
from collections.abc import Mapping
from enum import IntEnum, auto
from functools import lru_cache

from packwell.errors import Forbidden, Unauthorized
from packwell.server.settings import Settings

# A proxy on this host connects by loopback, on behalf of anyone who can reach it.
_PROXY_HEADERS = frozenset(
    ("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip")
)


class Role(IntEnum):  # It hashes faster than an Enum.
    """What a route does. It decides the token that the route needs, and the queue it waits in."""

    OPEN = auto()
    READ = auto()
    RUN = auto()
    CHANGE = auto()


def check(role: Role, settings: Settings, headers: Mapping[str, str], peer: str | None) -> None:
    """Raise unless a request with these headers, from the address `peer`, may take `role`."""
    if role is Role.OPEN:
        return
    if role is Role.CHANGE:
        _check_site(settings, headers)
        _check_change(settings, headers, peer)
    elif settings.token:
        _require_token(settings, headers)
        return
    if (settings.allowed_hosts or _is_local(settings, peer)) and not token_kind(settings, headers):
        _check_host(settings, headers)


def token_kind(settings: Settings, headers: Mapping[str, str]) -> str | None:
    """Which of the server's tokens a request bears: "admin" or "read"."""
    if "authorization" not in headers:
        return None
    tokens = {"admin": settings.admin_token, "read": settings.token}
    return next((kind for kind, token in tokens.items() if _holds(headers, token)), None)


@lru_cache(16)
def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _is_local(settings: Settings, peer: str | None) -> bool:
    # Inside another program the app cannot know the address it listens on, so the peer counts too.
    return is_loopback(settings.host) and (peer is None or is_loopback(peer))


def _check_change(settings: Settings, headers: Mapping[str, str], peer: str | None) -> None:
    local = _is_local(settings, peer)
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
    origin = headers.get("origin")
    # Any site can point its own name at 127.0.0.1, and is then of the same origin as this server.
    rebound = origin is not None and not settings.admin_token and not is_loopback(_host_in(origin))
    if rebound or _is_cross_site(headers):
        raise Forbidden("a change sent by another site's page is forbidden")


def _check_host(settings: Settings, headers: Mapping[str, str]) -> None:
    """Keep the pages that a browser shows away from a server which no token guards."""
    for header in ("host", "origin"):
        if header in headers and not _is_allowed(headers[header], settings.allowed_hosts):
            raise Forbidden(
                f"a request for the {header} {headers[header][:300]!r} may come from another "
                "site's page. For a proxy, add its name to --allowed-hosts, or set PACKWELL_TOKEN"
            )
    if _is_cross_site(headers):
        raise Forbidden("a request sent by another site's page is forbidden without a token")


def _is_cross_site(headers: Mapping[str, str]) -> bool:
    # The browser's own verdict holds behind a proxy that rewrites Host.
    if (site := headers.get("sec-fetch-site")) is not None:
        return site not in ("same-origin", "none")
    if (origin := headers.get("origin")) is not None:
        return origin.partition("://")[2].lower() != headers.get("host", "").lower()
    return False


@lru_cache(16)  # Parsing an address takes a twentieth of a small request.
def _is_allowed(address: str, allowed_hosts: str | None) -> bool:
    """Return whether a host is listed, or is one whose name no site on the Internet can own."""
    host = _host_in(address)
    listed = [_host_in(each.strip()) for each in (allowed_hosts or "").split(",")]
    if "*" in listed or host in listed or is_loopback(host) or "." not in host:
        return True
    try:
        ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return False
    return True


def _host_in(address: str) -> str:
    """Return the host of an origin or of a Host header, without its port."""
    authority = address.rpartition("://")[2].lower()
    return authority if authority.endswith("]") else authority.rsplit(":", 1)[0]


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
