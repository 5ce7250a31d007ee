"""How a bucket writes a name, a cache and a key: each as one line of JSON, under its subject."""

import json
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from packwell.store.records import Registration
from packwell.store.registry import rows
from packwell.store.registry.name_record import NameRecord
from packwell.store.registry.rows import Head, KeyRow

Values = dict[str, str]
"""By subject, such as `name/acme`, its JSON. That of a deleted subject is empty."""

NAME, CACHE, KEY = "name/", "cache/", "key/"
HAS_HAD_KEYS = "has-had-keys"
COLLECTION = "gc/"
"""Under this and its own id, a `gc` lists the paths that it may be deleting."""


class NameValue(NamedTuple):
    """A name's record and its versions by number. Each version has its `remote`, and is a stub."""

    record: NameRecord
    versions: dict[int, Registration]

    @classmethod
    def from_json(cls, name: str, text: str) -> "NameValue":
        fields = json.loads(text or "{}")
        record = NameRecord.from_json(json.dumps(fields.get("record", {})))
        versions = (_decoded(name, each, record) for each in fields.get("versions", ()))
        return cls(record, {each.version: each for each in versions})

    def to_json(self) -> str:
        if not self.versions:
            return ""
        versions = [_encoded(self.versions[number]) for number in sorted(self.versions)]
        fields = {"record": json.loads(self.record.to_json()), "versions": versions}
        return json.dumps(fields, separators=(",", ":"))


class CacheValue(NamedTuple):
    """A cache's settings. `fixed` is the blob that lists what a soft-finalized one accepts."""

    folder: str
    state: str = "open"
    max_bytes: int | None = None
    fixed: str = ""

    @classmethod
    def from_json(cls, text: str) -> "CacheValue":
        return cls(**json.loads(text))

    def to_json(self) -> str:
        return json.dumps(self._asdict())


def within(folder: str, values: Values) -> dict[str, str]:
    """Return the values of the subjects in a folder, by their names within it."""
    size = len(folder)
    return {subject[size:]: text for subject, text in values.items() if subject[:size] == folder}


def key_values(keys: Iterable[KeyRow]) -> Values:
    return {
        KEY + key.name: json.dumps({"token_hash": key.token_hash, "rights": json.loads(key.rights)})
        for key in keys
    }


def key_row(name: str, text: str) -> KeyRow:
    fields = json.loads(text)
    return KeyRow(name, fields["token_hash"], json.dumps(fields["rights"]))


def field_text(field: str, value: str) -> str:
    """Return a text that the JSON of every name holds, if one of its versions has this field."""
    return f'"{field}":"{value}"'


def records_in(values: Values) -> Iterable[tuple[str, str]]:
    """Yield the cache and the digest of the record of each version among these values."""
    for subject, text in values.items():
        if text and subject.startswith(NAME):
            yield from ((v["cache"], v["remote"]["record"]) for v in json.loads(text)["versions"])


def _encoded(version: Registration) -> dict[str, object]:
    if version.kind == "model":  # Its record lists them, and `remote` has their sums.
        version = replace(version, entries=(), tables=())
    head = rows.head_of(replace(version, is_stub=False))
    columns = {name: getattr(head, name) for name in ("version", "kind", "cache", "loaded")}
    columns |= {"file_stats": head.file_stats, "entries": json.loads(head.entries)}
    return columns | dict(json.loads(head.summary))


def _decoded(name: str, fields: dict[str, object], record: NameRecord) -> Registration:
    columns = [fields.pop(each) for each in ("version", "kind", "cache", "loaded", "file_stats")]
    entries = json.dumps(fields.pop("entries"))
    head = Head._make([0, name, *columns, json.dumps(fields | {"is_stub": True}), entries])
    return rows.registration_of(head, record)
