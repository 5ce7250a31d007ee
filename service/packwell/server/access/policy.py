"""Says which routes each principal may take. Which names it has is up to the principal itself."""

import hmac
from enum import IntEnum, auto

from packwell.errors import Forbidden, InvalidState, Unauthorized
from packwell.server.access import origins
from packwell.server.access.origins import Headers
from packwell.server.context import ANONYMOUS
from packwell.server.settings import Settings
from packwell.store import Key, Principal

ADMIN, READER = Principal(".admin"), Principal(".read")


class Role(IntEnum):  # An IntEnum hashes faster than an Enum.
    """What a route does. It decides the token that the route needs, and the queue it waits in."""

    OPEN = auto()
    READ = auto()
    RUN = auto()
    CHANGE = auto()
    PRIVATE_READ = auto()
    """It changes nothing, and is only for those who could."""


_FOR_OWNERS = frozenset({Role.CHANGE, Role.PRIVATE_READ})


class AccessPolicy:
    """Applies a server's access rules. With `refusal`, it refuses every change with that text."""

    def __init__(self, settings: Settings, refusal: str | None = None) -> None:
        self._settings = settings
        self._refusal = refusal
        self.has_admin_token = bool(settings.admin_token)
        # A token read from a file or a Kubernetes secret often ends in a newline.
        tokens = (ADMIN, settings.admin_token), (READER, settings.token)
        self._tokens = [(owner, token.strip().encode()) for owner, token in tokens if token]

    def bearer_of(self, token: str | None) -> Principal:
        """Return whose of the server's two tokens this is, comparing in constant time."""
        for principal, expected in self._tokens:
            if token and hmac.compare_digest(token.encode("latin-1"), expected):
                return principal
        return ANONYMOUS

    def authorize(
        self,
        role: Role,
        headers: Headers,
        peer: str | None,
        principal: Principal,
        has_had_keys: bool,
    ) -> None:
        """Raise unless a principal that is no key may take `role`, from the address `peer`."""
        if role is Role.OPEN:
            return
        needs_token = has_had_keys or bool(self._settings.token)
        if role in _FOR_OWNERS:
            self._authorize_owner(role, headers, peer, principal, needs_token)
        elif needs_token:
            _require_token(principal, headers)
        elif principal is ANONYMOUS:
            origins.check_host(self._settings, headers, peer)

    def authorize_key(self, role: Role, headers: Headers, key: Key, takes_keys: bool) -> None:
        """Raise unless a key may take `role`, on a route that does or does not take keys."""
        if not takes_keys:
            raise Forbidden("this is for the server's own tokens, and closed to a tenant's key")
        if role in _FOR_OWNERS:
            key.check_may_push()
            origins.check_site(headers, needs_token=True)
            if role is Role.CHANGE:
                self.check_changeable()

    def check_changeable(self) -> None:
        """Raise if this server makes no changes, whoever asks."""
        if self._refusal:
            raise InvalidState(self._refusal)
        if self._settings.read_only:
            raise InvalidState("the server runs with --read-only, and makes no changes")

    def check_manages_keys(self) -> None:
        """Raise if there is no admin token, without which the first key would lock everyone out."""
        if not self.has_admin_token:
            raise Forbidden("keys need an admin token: set PACKWELL_ADMIN_TOKEN on the server")

    def _authorize_owner(
        self,
        role: Role,
        headers: Headers,
        peer: str | None,
        principal: Principal,
        needs_token: bool,
    ) -> None:
        """Require the admin token, or on a server without tokens a direct client on loopback."""
        has_admin_token = self.has_admin_token
        if not has_admin_token:
            if needs_token:
                _require_token(principal, headers)
            if role is Role.CHANGE and (self._refusal or not needs_token):
                self.check_changeable()  # This comes first, or the advice would be to set a token.
        origins.check_site(headers, needs_token=has_admin_token)
        if has_admin_token or needs_token:
            _require_token(principal, headers)
            if principal is not ADMIN:
                raise Forbidden("this needs the server's PACKWELL_ADMIN_TOKEN, not PACKWELL_TOKEN")
        else:
            origins.require_direct_loopback(self._settings, headers, peer)
            origins.check_host(self._settings, headers, peer)
        if role is Role.CHANGE:
            self.check_changeable()


def bearer_token(headers: Headers) -> str | None:
    """Return the token of the Authorization header, if there is one."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else None


def _require_token(principal: Principal, headers: Headers) -> None:
    if principal is not ANONYMOUS:
        return
    if "authorization" in headers:
        raise Unauthorized("the bearer token is not known")
    raise Unauthorized("a token is needed: send the header 'Authorization: Bearer TOKEN'")
