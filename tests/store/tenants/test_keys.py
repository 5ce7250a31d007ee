"""Keys in the registry: in every worker at once, and after damage."""

import sqlite3
from contextlib import closing

import pytest

import packwell as pw
from packwell.store import KeyRights, Store, verify
from tests.server.samples import scaler

RIGHTS = KeyRights(models=["acme.*"], push=True)


def damage(path, *statements):
    with closing(sqlite3.connect(path / "registry.sqlite")) as connection, connection:
        for statement in statements:
            assert connection.execute(statement).rowcount


@pytest.mark.parametrize(
    ("pattern", "seen", "unseen"),
    [
        ("acme", ["acme"], ["acme2", "Acme", "my-acme"]),
        ("acme.*", ["acme.", "acme.a.b", "acme.z"], ["acme", "acmeXa", "acme-a"]),
        ("*-eu", ["a-eu", "-eu"], ["a-eu2"]),
        ("a*b*c", ["abc", "a_b_c"], ["acb"]),
    ],
)
def test_a_list_and_a_look_up_agree_on_a_pattern(store, pattern, seen, unseen):
    key = store.keys.put("k", KeyRights(models=[pattern])).key
    for name in seen + unseen:
        store.put_model(name, scaler(2))
    assert [each.name for each in store.registrations(by=key)] == sorted(seen)
    assert list(filter(key.sees, seen + unseen)) == seen
    assert [each.name for each in store.registrations(after=min(seen), limit=1, by=key)] == sorted(
        seen
    )[1:2]


def test_another_worker_never_answers_from_before_a_change(store, other):
    assert other.keys.find(None) == other.keys.peek(None) == (None, False)
    key, token = store.keys.put("acme", RIGHTS)
    assert other.keys.peek(None) is other.keys.peek(token) is None
    assert other.keys.find(token) == other.keys.peek(token) == (key, True)
    store.keys.revoke("acme")
    assert other.keys.peek(token) is None
    assert other.keys.find(token) == other.keys.peek(None) == (None, True)
    with pytest.raises(pw.Unauthorized, match="revoked"):
        other.put_model("acme.net", scaler(2), by=key)


def test_pages(store):
    names = [f"k{number:04}" for number in range(600)]
    for name in names:
        store.keys.put(name, RIGHTS)
    assert [key.name for key in store.keys.page()] == names
    assert [key.name for key in store.keys.page("k0010", 520)] == names[11:531]


@pytest.mark.parametrize("table", ["keys", "key_copies"])
@pytest.mark.parametrize(
    "statement",
    [
        """UPDATE {} SET rights = '{{"models": ["*"]}}' WHERE name = 'acme'""",
        "UPDATE {} SET token_hash = 'x' WHERE name = 'acme'",
        "DELETE FROM {}",
    ],
)
def test_a_key_is_mended_from_its_copy(path, table, statement):
    with Store(path) as store:
        key, token = store.keys.put("acme", RIGHTS)
    damage(path, statement.format(table))
    with Store(path) as store:
        assert store.keys.find(token) == (key, True)
        assert [finding.repaired for finding in verify(store)] == [True]


def test_a_store_whose_keys_are_lost_stays_closed(path):
    with Store(path) as store:
        token = store.keys.put("acme", RIGHTS).token
    damage(path, *(f"UPDATE {table} SET rights = 'x'" for table in ("keys", "key_copies")))
    with Store(path) as store:
        assert store.keys.find(token) == (None, True)
