import weakref

from packwell.lru_cache import LruCache


class Thing:
    pass


def test_the_cache_keeps_those_last_used():
    cache, owner = LruCache(2), Thing()
    first, second = (cache.get(owner, key, Thing) for key in "ab")
    assert cache.get(owner, "a", Thing) is first
    cache.get(owner, "c", Thing)
    assert cache.get(owner, "a", Thing) is first
    assert cache.get(owner, "b", Thing) is not second


def test_items_go_with_their_owner():
    cache, owner = LruCache(1), Thing()
    item = weakref.ref(cache.get(owner, "a", Thing))
    assert item() is not None
    del owner
    assert item() is None
    assert isinstance(cache.get(Thing(), "a", Thing), Thing)
