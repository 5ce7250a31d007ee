"""The client's calls on keys and their usage."""

from collections.abc import Sequence
from datetime import date
from typing import Any

from packwell.client.connection import Connection, Json, json_of, path_of, without_none
from packwell.wire.documents import dumps

_USAGE_ROWS = 10_000  # on a page


class KeyCalls(Connection):
    """Manages tenants' keys, which takes the admin token, and reads what they have used."""

    def create_key(
        self,
        name: str,
        models: Sequence[str],
        *,
        push: bool = False,
        bases: Sequence[str] = (),
        requests_per_second: float | None = None,
        max_bytes: int | None = None,
        expires: date | str | None = None,
    ) -> Json:
        """Create a key for these names, in which `*` stands for any text, and describe it.

        Its `token` is in this answer and in no other. A name that is taken is `AlreadyExists`.
        """
        rights = {"models": models, "push": push, "bases": bases, "expires": expires}
        limits = {"requests_per_second": requests_per_second, "max_bytes": max_bytes}
        return self._put_key(name, rights | limits, {"if-none-match": "*"})

    def update_key(self, name: str, **rights: Any) -> Json:
        """Change those arguments of `create_key` that are given. The key keeps its token."""
        stored = self._call("GET", path_of("keys", name))
        del stored["name"]
        return self._put_key(name, stored | rights, {"if-match": "*"})

    def keys(self) -> list[Json]:
        """Return the description of every key."""
        return list(self._call("GET", "/api/v1/keys")["keys"])

    def revoke_key(self, name: str) -> None:
        """Revoke a key, in every worker at once. Its models and its usage stay."""
        self._send("DELETE", path_of("keys", name))

    def usage(
        self,
        *,
        key: str | None = None,
        model: str | None = None,
        since: date | str | None = None,
        until: date | str | None = None,
    ) -> list[Json]:
        """Return the inference calls by hour, key and model. A time without an offset is in UTC."""
        query = without_none(key=key, model=model, since=since, until=until, limit=_USAGE_ROWS)
        rows, after = [], ""
        while after is not None:
            page = json_of(self._send("GET", "/api/v1/usage", params=query | {"after": after}))
            rows += page["usage"]
            after = page["next"]
        return rows

    def _put_key(self, name: str, rights: Json, headers: dict[str, str]) -> Json:
        path = path_of("keys", name)
        return json_of(self._send("PUT", path, content=dumps(rights), headers=headers))
