"""Decides who may do what: by the two tokens, the client's address, and the site that sent it."""

import hmac
import ipaddress
from collections.abc import Mapping
from enum import IntEnum, auto
from functools import lru_cache

from packwell.errors import Forbidden, InvalidState, Unauthorized
from packwell.server.settings import Settings

Headers = Mapping[str, str]

# A proxy on this host connects by loopback, on behalf of anyone who can reach it.
_PROXY_HEADERS = frozenset(
    ("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip")
)


class Role(IntEnum):  # An IntEnum hashes faster than an Enum.
    """What a route does. It decides the token that the route needs, and the queue it waits in."""

    OPEN = auto()
    READ = auto()
    RUN = auto()
    CHANGE = auto()


class AccessPolicy:
    """Applies a server's access rules. With `refusal`, it refuses every change with that text."""

    def __init__(self, settings: Settings, refusal: str | None = None) -> None:
        self._settings = settings
        self._refusal = refusal
        self.has_admin_token = bool(settings.admin_token)

    def authorize(self, role: Role, headers: Headers, peer: str | None) -> None:
        """Raise unless a request with these headers, from the address `peer`, may take `role`."""
        if role is Role.OPEN:
            return
        if role is Role.CHANGE:
            self._authorize_change(headers, peer)
        elif self._settings.token:
            self._require_token(headers)
        else:
            self._check_host(headers, peer)

    def check_changeable(self) -> None:
        """Raise if this server makes no changes, whoever asks."""
        if self._refusal:
            raise InvalidState(self._refusal)
        if self._settings.read_only:
            raise InvalidState("the server runs with --read-only, and makes no changes")

    def token_kind(self, headers: Headers) -> str | None:
        """Return "admin" or "read" for the server's token that a request bears, or else None."""
        if "authorization" not in headers:
            return None
        if _bears(headers, self._settings.admin_token):
            return "admin"
        return "read" if _bears(headers, self._settings.token) else None

    def _authorize_change(self, headers: Headers, peer: str | None) -> None:
        """Require the admin token, or on a server without tokens a direct client on loopback."""
        has_tokens = self._settings.token or self.has_admin_token
        if not has_tokens:
            self.check_changeable()  # This comes first, or the advice would be to set a token.
        self._check_site(headers)
        if not self.has_admin_token:
            self._require_direct_loopback(headers, peer)
        if has_tokens and self._require_token(headers) != "admin":
            raise Forbidden("a change needs the server's PACKWELL_ADMIN_TOKEN, not PACKWELL_TOKEN")
        self._check_host(headers, peer)
        self.check_changeable()

    def _require_token(self, headers: Headers) -> str:
        """Return the kind of the request's token, or raise if it has none that is known."""
        if "authorization" not in headers:
            raise Unauthorized("a token is needed: send the header 'Authorization: Bearer TOKEN'")
        if (kind := self.token_kind(headers)) is None:
            raise Unauthorized("the bearer token is not known")
        return kind

    def _require_direct_loopback(self, headers: Headers, peer: str | None) -> None:
        if not self._is_local(peer):
            how = "on an address other than loopback"
        elif not _PROXY_HEADERS.isdisjoint(headers):
            how = "through a proxy"
        else:
            return
        raise Forbidden(
            f"changes are forbidden {how} until PACKWELL_ADMIN_TOKEN is set on the server"
        )

    def _is_local(self, peer: str | None) -> bool:
        # Inside another program the app cannot know the address it listens on, so the peer counts.
        return is_loopback(self._settings.host) and (peer is None or is_loopback(peer))

    def _check_site(self, headers: Headers) -> None:
        """Refuse a change that a browser sends on behalf of another site's page."""
        # Any site can point its name at 127.0.0.1, and is then of the same origin as this server.
        has_outside_origin = "origin" in headers and not is_loopback(_host_in(headers["origin"]))
        may_be_rebound = has_outside_origin and not self.has_admin_token
        if may_be_rebound or _is_cross_site(headers):
            raise Forbidden("a change sent by another site's page is forbidden")

    def _check_host(self, headers: Headers, peer: str | None) -> None:
        """Keep the pages that a browser shows away from a server which no token guards."""
        allowed_hosts = self._settings.allowed_hosts
        has_host_rule = allowed_hosts or self._is_local(peer)
        if not has_host_rule or self.token_kind(headers):
            return
        for header in ("host", "origin"):
            if header in headers and not _is_allowed(headers[header], allowed_hosts):
                raise Forbidden(
                    f"a request for the {header} {headers[header][:300]!r} may come from another "
                    "site's page. For a proxy, add its name to --allowed-hosts, or set "
                    "PACKWELL_TOKEN"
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


def _bears(headers: Headers, token: str | None) -> bool:
    """Return whether the Authorization header holds this token, comparing in constant time."""
    # A token read from a file or a Kubernetes secret often ends in a newline.
    expected = (token or "").strip().encode()
    if not expected:
        return False
    scheme, _, sent = headers["authorization"].partition(" ")
    if scheme.lower() != "bearer":
        return False
    return hmac.compare_digest(sent.strip().encode("latin-1"), expected)
