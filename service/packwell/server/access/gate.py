"""Gives each request its principal, and lets it in or refuses it. Both transports come here."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

from packwell.server.access.policy import AccessPolicy, Role, bearer_token
from packwell.server.access.rates import RateLimiter
from packwell.server.context import ANONYMOUS, RequestContext
from packwell.store import KeyLookup, Keys


class Gate:
    """Applies the policy, a store's keys and their rates. Call it from the event loop."""

    def __init__(self, policy: AccessPolicy, keys: Keys, rates: RateLimiter) -> None:
        self._policy, self._keys, self._rates = policy, keys, rates
        # A request that has not shown who sent it gets no place in the queues of those that have.
        self._lookups = ThreadPoolExecutor(1, "packwell-key")
        keys.find(None)

    async def admit(
        self, request: RequestContext, role: Role, takes_keys: bool, *, counts: bool = True
    ) -> None:
        """Set a request's principal, and raise unless that may take `role` now.

        Unless it `counts`, as a second look at one request does not, no key's rate applies.
        """
        if role is Role.OPEN:
            return
        headers, policy = request.headers, self._policy
        token = bearer_token(headers)
        key, has_had_keys = self._keys.peek(token) or await self._find(token)
        if not key:
            request.principal = principal = policy.bearer_of(token)
            policy.authorize(role, headers, request.peer, principal, has_had_keys)
            return
        request.principal, request.key_name = key, key.name
        key.check_unexpired()
        policy.authorize_key(role, headers, key, takes_keys)
        if counts and key.rate:
            self._rates.take(key.name, key.rate)

    def close(self) -> None:
        self._lookups.shutdown(wait=False)

    async def _find(self, token: str | None) -> KeyLookup:
        if self._policy.bearer_of(token) is not ANONYMOUS:
            return KeyLookup(None, False)  # The server's own tokens do not depend on the store.
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._lookups, self._keys.find, token, time.monotonic())
