"""The registry's formats, as the steps that lead from an empty file to the current one."""

import json
from sqlite3 import Connection

from packwell.cache.database import run_script
from packwell.store.loading.upgrades import format_3_configs
from packwell.store.registry import rows, sums
from packwell.store.registry.database import Formats


def _add_checksums_and_copies(connection: Connection) -> None:
    """Format 2 keeps each record twice, with checksums."""
    run_script(
        connection,
        """
        ALTER TABLE caches ADD checksum BLOB;
        ALTER TABLE registrations ADD head_checksum BLOB;
        ALTER TABLE registrations ADD body_checksum BLOB;
        CREATE INDEX tensors_by_digest_copy ON tensors (digest);
        CREATE TABLE cache_copies (name TEXT PRIMARY KEY, folder TEXT, checksum BLOB);
        CREATE TABLE head_copies (
            serial INTEGER PRIMARY KEY REFERENCES registrations ON DELETE CASCADE,
            name TEXT, version INTEGER, kind TEXT, cache TEXT, loaded INTEGER, stamp TEXT,
            summary TEXT, entries TEXT, checksum BLOB
        );
        CREATE INDEX head_copies_by_name ON head_copies (name);
        CREATE TABLE body_copies (
            serial INTEGER PRIMARY KEY REFERENCES registrations ON DELETE CASCADE,
            definition TEXT, tensors TEXT, checksum BLOB
        )
        """,
    )
    for cache, _ in list(rows.caches(connection)):
        connection.execute("DELETE FROM caches WHERE name = ?", (cache.name,))
        rows.insert_cache(connection, cache)
    for head, _ in list(rows.heads(connection)):
        ((body, _),) = rows.bodies(connection, "serial = ?", head.serial)
        try:
            rows.registration_of(head)
            json.loads(body.definition)
        except (ValueError, TypeError, KeyError):
            head, body = rows.lost(head)
        for table in ("entries", "tensors", "registrations"):
            connection.execute(f"DELETE FROM {table} WHERE serial = ?", (head.serial,))
        rows.insert(connection, head, body)


def _add_sums(connection: Connection) -> None:
    """Format 3 keeps running totals, and a log of removals for the workers."""
    run_script(
        connection,
        """
        CREATE TABLE usage (
            cache TEXT, key TEXT, bytes INTEGER, loaded INTEGER, total INTEGER,
            PRIMARY KEY (cache, key)
        ) WITHOUT ROWID;
        CREATE TABLE sums (name TEXT PRIMARY KEY, value INTEGER) WITHOUT ROWID;
        CREATE TABLE removals (generation INTEGER, serial INTEGER);
        CREATE INDEX removals_by_generation ON removals (generation)
        """,
    )
    sums.recount(connection)


def _add_names(connection: Connection) -> None:
    """Format 4 keeps a configuration with its name, and not with each version."""
    run_script(
        connection,
        """
        CREATE TABLE names (name TEXT PRIMARY KEY, record TEXT, checksum BLOB);
        CREATE TABLE name_copies (name TEXT PRIMARY KEY, record TEXT, checksum BLOB);
        CREATE INDEX registrations_in_service ON registrations (name, version) WHERE loaded;
        CREATE INDEX head_copies_in_service ON head_copies (name, version) WHERE loaded;
        CREATE INDEX head_copies_by_version ON head_copies (name, version);
        DROP INDEX head_copies_by_name
        """,
    )
    format_3_configs.move_to_names(connection)


def _allow_any_file_format(connection: Connection) -> None:
    """Format 5 has other definitions of models, which `model_definitions` converts as they load.

    No table changes: the new number only keeps earlier releases out.
    """


def _allow_precisions(connection: Connection) -> None:
    """Format 6 has a `precision` in a model's source.

    No table changes. An earlier release would ignore that field, answer otherwise, and drop it.
    """


def _add_keys(connection: Connection) -> None:
    """Format 7 has keys, promoted versions, adapters' own files, and a copy of a bucket's log."""
    run_script(
        connection,
        """
        CREATE TABLE keys (name TEXT PRIMARY KEY, token_hash TEXT, rights TEXT, checksum BLOB);
        CREATE TABLE key_copies (
            name TEXT PRIMARY KEY, token_hash TEXT, rights TEXT, checksum BLOB
        );
        CREATE INDEX keys_by_token ON keys (token_hash);
        CREATE INDEX key_copies_by_token ON key_copies (token_hash);
        CREATE TABLE remote (
            subject TEXT PRIMARY KEY, number INTEGER, value TEXT, is_deferred INTEGER
        );
        CREATE INDEX remote_deferred ON remote (subject) WHERE is_deferred;
        CREATE TABLE remote_position (position INTEGER NOT NULL, entry_id BLOB);
        INSERT INTO remote_position VALUES (0, x'');
        CREATE TABLE fetched (
            serial INTEGER PRIMARY KEY REFERENCES registrations ON DELETE CASCADE, used_at REAL
        )
        """,
    )


# Never edit a step that has been released: append one that converts the format before it.
MIGRATIONS = (
    """
    CREATE TABLE history (generation INTEGER NOT NULL);
    INSERT INTO history VALUES (0);
    CREATE TABLE caches (name TEXT PRIMARY KEY, folder TEXT NOT NULL);
    CREATE TABLE registrations (
        serial INTEGER PRIMARY KEY,
        name TEXT NOT NULL,
        version INTEGER NOT NULL,
        kind TEXT NOT NULL,
        cache TEXT NOT NULL REFERENCES caches,
        loaded INTEGER NOT NULL,
        stamp TEXT,
        summary TEXT NOT NULL,
        definition TEXT NOT NULL,
        UNIQUE (name, version)
    );
    CREATE TABLE entries (
        serial INTEGER REFERENCES registrations ON DELETE CASCADE ON UPDATE CASCADE,
        layer INTEGER,
        key TEXT NOT NULL,
        bytes INTEGER NOT NULL,
        hit INTEGER NOT NULL,
        PRIMARY KEY (serial, layer)
    ) WITHOUT ROWID;
    CREATE TABLE tensors (
        serial INTEGER REFERENCES registrations ON DELETE CASCADE ON UPDATE CASCADE,
        digest TEXT,
        PRIMARY KEY (serial, digest)
    ) WITHOUT ROWID;
    CREATE INDEX tensors_by_digest ON tensors (digest)
    """,
    _add_checksums_and_copies,
    _add_sums,
    _add_names,
    _allow_any_file_format,
    _allow_precisions,
    _add_keys,
)

REGISTRY_FORMATS = Formats(MIGRATIONS, format_3_configs.move_to_names)
