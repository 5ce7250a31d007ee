"""Creates and revokes the keys of a store, and finds the key that a token belongs to."""

import time
from functools import lru_cache
from sqlite3 import Connection
from typing import NamedTuple

from blake3 import blake3

from packwell.errors import AlreadyExists, InvalidParameter, NotFound, Unauthorized
from packwell.store.directory import StoreDirectory
from packwell.store.principals import UNRESTRICTED, Key, KeyRights, Principal
from packwell.store.records import check_name
from packwell.store.registry import rows
from packwell.store.registry.database import generation_of, intact, require
from packwell.store.registry.rows import KeyRow
from packwell.store.registry.values import KEY
from packwell.store.upstream import retried
from packwell.wire.tokens import is_token, new_token

_PAGE_KEYS = 512  # read in one transaction, during which this process can load no model
_PARSED_KEYS = 1 << 14  # They are looked up again after each change to any of them.


class KeyLookup(NamedTuple):
    """A token's key, if it has one, and whether the store has ever had any."""

    key: Key | None
    has_had_keys: bool


_NO_KEYS, _UNKNOWN = KeyLookup(None, False), KeyLookup(None, True)


class Issued(NamedTuple):
    """A key, and its token if that has just been made."""

    key: Key
    token: str | None


class Keys:
    """A store's keys. Once a change to one is acknowledged, no worker answers from before it."""

    def __init__(self, directory: StoreDirectory) -> None:
        self._directory = directory
        self._database = directory.registry.database
        self._published = self._database.published
        # What is right for one generation, by token. One attribute, so that `peek` needs no lock.
        self._view: tuple[int, list[KeyRow], dict[str, KeyLookup]] = (-1, [], {})

    def peek(self, token: str | None) -> KeyLookup | None:
        """Answer as `find` would, if that takes no work. It never blocks."""
        generation, marks, known = self._view
        is_current = generation == self._published[0]
        if not marks:
            return _NO_KEYS if is_current and not (token and is_token(token)) else None
        if is_current and (lookup := known.get(token or "")):
            return lookup
        return None if token and is_token(token) else _UNKNOWN

    def find(self, token: str | None, sent_at: float | None = None) -> KeyLookup:
        """Look up a token that was sent at a monotonic time. A key that has expired is found."""
        lookup = self._find(token)
        if token and not lookup.key and is_token(token) and self._directory.upstream.look(sent_at):
            return self._find(token)
        return lookup

    def confirm(self, principal: Principal) -> None:
        """Raise if a key is no longer what it was when its request began."""
        if isinstance(principal, Key):
            principal.check_unexpired()
            if self._named(principal.name) != principal:
                raise Unauthorized("the key was revoked or changed during the request")

    def get(self, name: str) -> Key:
        """Return the key of a name."""
        check_name(name, "key name")
        return self._directory.upstream.looking_first(lambda: self._existing(name))

    def page(self, after: str = "", limit: int | None = None, search: str = "") -> list[Key]:
        """List the keys whose names follow `after`, and contain `search` in any case."""
        keys: list[Key] = []
        while limit is None or len(keys) < limit:
            page = self._select(
                "name IN (SELECT name FROM keys WHERE name > ? AND instr(lower(name), ?) "
                "ORDER BY name LIMIT ?)",
                keys[-1].name if keys else after,
                search.strip().lower(),
                _PAGE_KEYS,
            )
            keys += page
            if len(page) < _PAGE_KEYS:
                break
        return keys[:limit]

    @retried
    def put(
        self, name: str, rights: KeyRights, *, create_only: bool = False, update_only: bool = False
    ) -> Issued:
        """Create a key. One that exists gets these rights, and keeps its token."""
        check_name(name, "key name")
        with self._directory.ordered(KEY + name, UNRESTRICTED):
            old = self._existing(name) if update_only else self._named(name)
            if old and create_only:
                raise AlreadyExists(f"key {name!r} exists, and the request was only to create")
            expires = None if old and old.rights.expires == rights.expires else rights.expires
            if expires and expires.timestamp() <= time.time():
                raise InvalidParameter(f"expires is {expires.isoformat()}, which has passed")
            token = new_token()
            row = KeyRow(name, old.token_hash if old else _hash(token), rights.model_dump_json())
            self._directory.upstream.change_keys([row], ())
        return Issued(_key_of(row), None if old else token)

    @retried
    def revoke(self, name: str) -> None:
        """Delete a key. Its models and its usage stay."""
        check_name(name, "key name")
        with self._directory.ordered(KEY + name, UNRESTRICTED, frees=True):
            self._existing(name)
            self._directory.upstream.change_keys((), [name])

    def _find(self, token: str | None) -> KeyLookup:
        def read(connection: Connection) -> tuple[int, list[KeyRow], list[KeyRow]]:
            marks = _read(connection, "name = ?", rows.KEYS_MARK)
            found = _read(connection, "token_hash = ?", _hash(token)) if token else []
            return generation_of(connection), marks, found

        generation, marks, found = self._database.read(read)
        _, old_marks, known = self._view
        known = known if marks == old_marks else {}
        self._view = generation, marks, known
        key = next(map(_key_of, found), None)
        lookup = KeyLookup(key, bool(marks))
        if token and key:
            known[token] = lookup
        return lookup

    def _existing(self, name: str) -> Key:
        if not (key := self._named(name)):
            raise NotFound(f"there is no key named {name!r}")
        return key

    def _named(self, name: str) -> Key | None:
        return next(iter(self._select("name = ?", name)), None)

    def _select(self, where: str, *values: object) -> list[Key]:
        found = self._database.read(lambda connection: _read(connection, where, *values))
        return list(map(_key_of, found))


def _read(connection: Connection, where: str, *values: object) -> list[KeyRow]:
    """Return the matching rows, which both copies must have."""
    found = intact(rows.keys(connection, where, *values))
    require(found == intact(rows.copies(connection, KeyRow, where, *values)))
    return found


@lru_cache(_PARSED_KEYS)
def _key_of(row: KeyRow) -> Key:
    return Key(row.name, row.token_hash, KeyRights.model_validate_json(row.rights))


def _hash(token: str) -> str:
    """Return what is stored of a token. With 256 random bits, it needs no slow hash."""
    return blake3(token.encode()).hexdigest()
