"""The server's small parts, each alone."""

import os
import weakref

import pytest

import packwell as pw
from packwell.operators.plan_cache import PlanCache
from packwell.server import Settings
from packwell.server.access import Role, check
from packwell.server.metrics.recorder import MetricsRecorder, Phases
from packwell.server.metrics.shared_counters import SharedCounters


class Thing:
    pass


def test_the_plan_cache_keeps_those_last_used():
    plans, owner = PlanCache(2), Thing()
    first, second = (plans.get(owner, key, Thing) for key in "ab")
    assert plans.get(owner, "a", Thing) is first
    plans.get(owner, "c", Thing)
    assert plans.get(owner, "a", Thing) is first
    assert plans.get(owner, "b", Thing) is not second


def test_plans_go_with_their_owner():
    plans, owner = PlanCache(1), Thing()
    plan = weakref.ref(plans.get(owner, "a", Thing))
    assert plan() is not None
    del owner
    assert plan() is None
    assert isinstance(plans.get(Thing(), "a", Thing), Thing)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_processes_lose_no_count():
    table, children = SharedCounters(shared=True), []
    for _ in range(3):
        if (pid := os.fork()) == 0:
            try:
                for turn in range(2000):
                    with table:
                        table.row(f"key {turn % 10}")[0] += 1
            finally:
                os._exit(0)
        children.append(pid)
    for pid in children:
        os.waitpid(pid, 0)
    assert [row[0] for row in table.read().values()] == [600] * 10


def test_a_forgotten_name_starts_from_zero_and_its_row_is_reused():
    metrics, phases = MetricsRecorder(), Phases(1, 2, 3, 4)
    for name in ("a", "b", "a"):
        metrics.success((name, 1), 5, phases, 10)
        series = metrics.report(lambda name=name: [(name, 1)]).served
        assert [(key, s.count, s.batch_rows, s.phases) for key, s in series.items()] == [
            ((name, 1), 1, 5, phases)
        ]


@pytest.mark.parametrize(
    ("headers", "allowed"),
    [
        ({}, True),
        ({"origin": "http://127.0.0.1:8080"}, True),
        ({"origin": "http://[::1]:8080", "host": "[::1]:8080"}, True),
        ({"origin": "http://localhost:3000", "sec-fetch-site": "same-origin"}, True),
        ({"origin": "http://127.0.0.1:3000"}, False),
        ({"origin": "https://site.example"}, False),
        ({"origin": "null"}, False),
        ({"sec-fetch-site": "cross-site"}, False),
        ({"sec-fetch-site": "same-site"}, False),
        ({"origin": "http://site.example:8080", "host": "site.example:8080"}, False),
    ],
)
def test_the_cross_site_rule(headers, allowed):
    arguments = Settings(), {"host": "127.0.0.1:8080"} | headers, "127.0.0.1"
    assert check(Role.RUN, *arguments) is None
    if allowed:
        assert check(Role.CHANGE, *arguments) is None
    else:
        with pytest.raises(pw.Forbidden, match="another site"):
            check(Role.CHANGE, *arguments)


@pytest.mark.parametrize(
    ("host", "peer"), [("0.0.0.0", "127.0.0.1"), ("::", "::1"), ("127.0.0.1", "192.0.2.1")]
)
def test_another_address_takes_changes_only_with_an_admin_token(host, peer):
    assert check(Role.RUN, Settings(host=host), {}, peer) is None
    with pytest.raises(pw.Forbidden, match="PACKWELL_ADMIN_TOKEN"):
        check(Role.CHANGE, Settings(host=host), {}, peer)
    page = {"authorization": "Bearer a", "origin": "https://site.example", "host": "site.example"}
    assert check(Role.CHANGE, Settings(host=host, admin_token="a\n"), page, peer) is None


def test_one_token_alone():
    bearer = {"authorization": "bearer t"}
    assert check(Role.READ, Settings(admin_token="a"), {}, None) is None
    with pytest.raises(pw.Unauthorized):
        check(Role.CHANGE, Settings(token="t"), {}, None)
    with pytest.raises(pw.Forbidden, match="PACKWELL_ADMIN_TOKEN"):
        check(Role.CHANGE, Settings(token="t"), bearer, None)


def test_settings_hide_tokens_and_refuse_nonsense():
    assert "hunter2" not in repr(Settings(token="hunter2", admin_token="hunter2"))
    with pytest.raises(pw.InvalidParameter, match="workers is 0"):
        Settings(workers=0)


def test_threads_are_divided_among_workers():
    from packwell.server.inference_service import threads_for

    assert [threads_for(Settings(threads=8, workers=3), index) for index in range(3)] == [3, 3, 2]
    assert [threads_for(Settings(threads=1, workers=2), index) for index in range(2)] == [1, 1]
