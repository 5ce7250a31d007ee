"""Tells where a request comes from: this machine, a proxy, or another site's page in a browser."""

import ipaddress
from collections.abc import Mapping
from functools import lru_cache

from packwell.errors import Forbidden
from packwell.server.settings import Settings

Headers = Mapping[str, str]

# A proxy on this host connects by loopback, on behalf of anyone who can reach it.
_PROXY_HEADERS = frozenset(
    ("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip")
)


def require_direct_loopback(settings: Settings, headers: Headers, peer: str | None) -> None:
    """Refuse a request that has not come straight from this machine."""
    if not _is_local(settings, peer):
        how = "on an address other than loopback"
    elif not _PROXY_HEADERS.isdisjoint(headers):
        how = "through a proxy"
    else:
        return
    raise Forbidden(f"changes are forbidden {how} until PACKWELL_ADMIN_TOKEN is set on the server")


def check_site(headers: Headers, *, needs_token: bool) -> None:
    """Refuse a change that a browser sends on behalf of another site's page."""
    # Any site can point its name at 127.0.0.1, and is then of the same origin as this server.
    has_outside_origin = "origin" in headers and not is_loopback(_host_in(headers["origin"]))
    may_be_rebound = has_outside_origin and not needs_token
    if may_be_rebound or _is_cross_site(headers):
        raise Forbidden("a change sent by another site's page is forbidden")


def check_host(settings: Settings, headers: Headers, peer: str | None) -> None:
    """Keep the pages that a browser shows from sending requests without a token."""
    allowed_hosts = settings.allowed_hosts
    if not (allowed_hosts or _is_local(settings, peer)):
        return
    for header in ("host", "origin"):
        if header in headers and not _is_allowed(headers[header], allowed_hosts):
            raise Forbidden(
                f"a request for the {header} {headers[header][:300]!r} may come from another "
                "site's page. For a proxy, add its name to --allowed-hosts, or set PACKWELL_TOKEN"
            )
    if _is_cross_site(headers):
        raise Forbidden("a request sent by another site's page is forbidden without a token")


@lru_cache(16)
def is_loopback(host: str) -> bool:
    """Return whether a host name or an address can only mean this machine."""
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _is_local(settings: Settings, peer: str | None) -> bool:
    # Inside another program the app cannot know the address it listens on, so the peer counts.
    return is_loopback(settings.host) and (peer is None or is_loopback(peer))


def _is_cross_site(headers: Headers) -> bool:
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
    listed = [_host_in(name.strip()) for name in (allowed_hosts or "").split(",")]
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
