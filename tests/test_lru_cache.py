import weakref

from packwell.lru_cache import LruCache


class Thing:
    pass


def test_the_plan_cache_keeps_those_last_used():
    plans, owner = LruCache(2), Thing()
    first, second = (plans.get(owner, key, Thing) for key in "ab")
    assert plans.get(owner, "a", Thing) is first
    plans.get(owner, "c", Thing)
    assert plans.get(owner, "a", Thing) is first
    assert plans.get(owner, "b", Thing) is not second


def test_plans_go_with_their_owner():
    plans, owner = LruCache(1), Thing()
    plan = weakref.ref(plans.get(owner, "a", Thing))
    assert plan() is not None
    del owner
    assert plan() is None
    assert isinstance(plans.get(Thing(), "a", Thing), Thing)
