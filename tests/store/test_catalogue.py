"""Families and the catalogue, against a plain recount."""

import random

import pytest

from packwell.store import Store
from packwell.store.families import families_of
from tests.server.samples import WEIGHTS
from tests.support.encoder import Encoder


@pytest.mark.parametrize("seed", range(30))
def test_families_are_the_connected_users_and_their_bytes_add_up(seed):
    rng = random.Random(seed)
    uses = {n: rng.choices("abcdefghijklmnopqrstuvwxyz", k=rng.randint(1, 3)) for n in range(12)}
    sizes = {key: rng.randint(1, 1000) for keys in uses.values() for key in keys}
    found = list(families_of(uses, sizes))
    assert sorted(serial for family in found for serial in family.members) == list(uses)
    for family in found:
        keys = set(uses[min(family.members)])
        for _ in uses:
            members = {serial for serial in uses if keys.intersection(uses[serial])}
            keys = {key for serial in members for key in uses[serial]}
        assert family.members.keys() == members
        stored = sum(sizes[key] for key in keys)
        assert family.shared_bytes + family.own_bytes == stored
        assert family.bytes_saved == sum(sizes[k] for n in members for k in uses[n]) - stored
        for serial, share in family.members.items():
            others = {key for n in members - {serial} for key in uses[n]}
            assert share.own_bytes == sum(sizes[key] for key in set(uses[serial]) - others)
            assert share.shared_bytes == sum(sizes[key] for key in set(uses[serial]) & others)


def test_it_follows_the_changes_of_another_worker(tmp_path):
    def seen():
        listing, families = reader.catalogue.families()
        sizes = {serial: len(family.members) for serial, family in families.items()}
        return [(each.label, each.state, sizes.get(each.serial)) for each in listing.values()]

    with Store(tmp_path) as store, Store(tmp_path) as reader:
        assert seen() == []
        store.caches.put("apart")
        for name, cache in (("net-10", "default"), ("Net-9", "default"), ("other", "apart")):
            store.put_model(name, Encoder(head=len(name)).content, cache=cache)
        store.put_operator("pool", "max_pooling2d", {"pool_size": 2}, {})
        assert seen() == [
            ("Net-9:1", "ready", 2),
            ("net-10:1", "ready", 2),
            ("other:1", "ready", 1),
            ("pool", "ready", None),
        ]
        store.delete("Net-9")
        store.unload("other")
        store.put_operator("pool", "deconvolution2d", {}, {"weights": WEIGHTS})
        assert seen() == [
            ("net-10:1", "ready", 1),
            ("other:1", "unloaded", 1),
            ("pool", "ready", 1),
        ]
        (alone,) = store.registrations(name="net-10")
        assert reader.catalogue.families()[1][alone.serial].own_bytes == alone.bytes
