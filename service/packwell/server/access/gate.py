"""Gives each request its principal, and lets it in or refuses it. Both transports come here."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from packwell.server.access.policy import AccessPolicy, Role, bearer_token
from packwell.server.access.rates import RateLimiter
from packwell.server.context import ANONYMOUS, RequestContext
from packwell.store import Key, KeyLookup, Keys
from packwell.wire.tokens import is_token

_NOT_LOOKED_UP = KeyLookup(None, has_had_keys=False)


class Gate:
    """Applies the policy, a store's keys and their rates. Call it from the event loop."""

    def __init__(self, policy: AccessPolicy, keys: Keys, rates: RateLimiter) -> None:
        self._policy, self._keys, self._rates = policy, keys, rates
        # A request that has not shown who sent it gets no place in the queues of those that have.
        self._lookups = ThreadPoolExecutor(1, "packwell-key")
        keys.find(None)

    async def admit(self, request: RequestContext, role: Role, takes_keys: bool) -> None:
        """Authorize a request, and count it against its key's rate."""
        await self.authorize(request, role, takes_keys)
        if isinstance(request.principal, Key):
            self._rates.take(request.principal)

    async def authorize(self, request: RequestContext, role: Role, takes_keys: bool) -> None:
        """Set a request's principal, and raise unless that may take `role` now."""
        if role is Role.OPEN:
            return
        headers, policy = request.headers, self._policy
        token, lookup = bearer_token(headers), _NOT_LOOKED_UP
        request.principal = policy.bearer_of(token)
        if request.principal is ANONYMOUS:
            token = token if token and is_token(token) else None
            lookup = self._keys.peek(token) or await self._find(token)
        if key := lookup.key:
            request.principal = key
            key.check_unexpired()
            policy.authorize_key(role, headers, key, takes_keys)
        else:
            policy.authorize(role, headers, request.peer, request.principal, lookup.has_had_keys)

    def close(self) -> None:
        self._lookups.shutdown(wait=False)

    async def _find(self, token: str | None) -> KeyLookup:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._lookups, self._keys.find, token)
