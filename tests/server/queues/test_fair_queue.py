"""The order of the queue, on a simulated clock and cores that running jobs share evenly."""

import random
from collections import Counter

import pytest

from packwell.server.queues.fair_queue import FairQueue, QueueEntry

MS = 1_000_000


def simulate(tenants, threads=2, seconds=20):
    """Each tenant has clients that never pause, and a cost. Gives their shares and latencies."""
    queue, left, done = FairQueue(threads, 1000), {}, Counter()
    latencies, step = {name: [] for name in tenants}, MS // 2

    def send(name, now):
        queue.add(job := QueueEntry(name, 100, now))
        left[job] = tenants[name][1] * MS

    for name, (clients, _) in tenants.items():
        for _ in range(clients):
            send(name, 0)
    for now in range(step, seconds * 1000 * MS, step):
        while queue.start_next(now):
            pass
        progress = step * min(1, threads / len(queue.running))
        for job in list(queue.running):
            left[job] -= progress
            done[job.tenant] += progress
            if left[job] <= 0:
                queue.finish(job, now + step)
                latencies[job.tenant].append((now + step - job.queued_ns) / MS)
                send(job.tenant, now + step)
    return {name: ns / done.total() for name, ns in done.items()}, latencies


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(
    "tenants",
    [{"a": (1, 20), "b": (31, 20)}, {"a": (8, 4), "b": (8, 60)}, {"a": (4, 10), "b": (30, 10)}],
)
def test_two_tenants_share_the_time_whatever_their_clients_and_costs(tenants, threads):
    shares, _ = simulate(tenants, threads)
    assert min(shares.values()) > 0.4


def test_a_thread_waits_a_moment_for_a_model_that_has_had_less():
    queue, (*_, lone) = filled(*"bbba", threads=2)
    busy, started = queue.start_next(0), queue.start_next(0)
    assert started is lone
    queue.finish(busy, 50 * MS)
    assert queue.start_next(50 * MS)
    queue.finish(lone, 51 * MS)
    assert queue.start_next(52 * MS) is None
    assert queue.start_next(57 * MS).tenant == "b"


def test_a_short_run_passes_long_ones():
    _, latencies = simulate({"long": (32, 500), "short": (1, 0.5)}, seconds=5)
    assert sorted(latencies["short"])[len(latencies["short"]) * 99 // 100] <= 2
    assert len(latencies["long"]) >= 10


@pytest.mark.parametrize("tenants", [100, 1000])
def test_a_tenant_that_comes_back_is_not_passed_by_all_that_are_new(tenants):
    rng, clients, waits, alone = random.Random(0), 32, [], set()
    queue, _ = filled(*map(str, range(clients)), capacity=clients)
    for turn in range(3000):
        now = turn * 5 * MS
        job = queue.start_next(now)
        waits += [now - job.queued_ns] * (job in alone)
        queue.finish(job, now + 5 * MS)
        job = QueueEntry(str(rng.randrange(tenants)), 1, now + 5 * MS)
        if not queue.has_waiting(job.tenant):
            alone.add(job)
        queue.add(job)
    assert max(waits) < 3 * clients * 5 * MS


def filled(*tenants, threads=1, capacity=10):
    queue, jobs = FairQueue(threads, capacity), [QueueEntry(m, 1, n) for n, m in enumerate(tenants)]
    for job in jobs:
        queue.add(job)
    return queue, jobs


def drain(queue):
    order = []
    while job := queue.start_next(0):
        order.append(job)
        queue.finish(job, MS)
    return order


def test_priority_orders_a_models_jobs_and_no_other():
    queue, (a0, a1, a2, a3, b) = filled(*"aaaab")
    for job, priority in ((a3, 1), (a1, 2), (a2, 2)):
        queue.set_priority(job, priority)
    order = drain(queue)
    assert b in order[:2]
    assert [job for job in order if job is not b] == [a3, a1, a2, a0]


def test_time_spent_idle_earns_no_credit():
    queue, _ = filled(*"a" * 10)
    drain(queue)
    for n, tenant in enumerate("bbbbbaaaaa"):
        queue.add(QueueEntry(tenant, 1, n))
    assert "a" in [job.tenant for job in drain(queue)[:3]]


def test_the_model_that_fills_the_queue_is_the_one_refused():
    queue, jobs = filled(*"aaaaa", capacity=4)
    queue.start_next(0)
    assert queue.pop_overflow() is None
    assert queue.has_room_for("b") and not queue.has_room_for("a")
    queue.add(QueueEntry("b", 1, 5))
    assert queue.pop_overflow() is jobs[-1]
    assert queue.pop_overflow() is None


def test_spare_threads_are_bounded():
    queue, _ = filled(*map(str, range(50)), threads=2, capacity=100)
    for now in range(0, 10_000 * MS, 100 * MS):
        queue.start_next(now)
    assert 2 < len(queue.running) <= 6


def mergeable(*tenants, threads=1):
    """A queue of these jobs. Those of tenants whose names are in capitals may share a run."""
    queue, jobs = FairQueue(threads, 100), [QueueEntry(m, 1, n) for n, m in enumerate(tenants)]
    for job in jobs:
        job.merge_key = "trunk" if job.tenant.isupper() else None
        queue.add(job)
    return queue, jobs


def followers_of(queue, leader):
    return list(iter(lambda: queue.start_follower(leader, lambda _: True, 0), None))


def test_each_member_of_a_run_is_charged_for_its_share():
    queue, (leader, follower, other) = mergeable("A", "B", "c")
    assert (queue.start_next(0), followers_of(queue, leader)) == (leader, [follower])
    leader.size_in_run, follower.size_in_run = 10, 30
    queue.finish(leader, 80 * MS)
    charges = [job.account.charged_ns for job in (leader, follower, other)]
    assert (charges, queue.running, queue.waiting) == ([20 * MS, 60 * MS, 0], [], 1)


def test_a_tenant_cannot_follow_its_way_far_ahead_of_one_that_waits():
    queue, (heavy, *_) = mergeable("A")
    queue.start_next(0)
    light, other = QueueEntry("B", 1, 0), QueueEntry("c", 1, 1)
    light.merge_key = "trunk"
    for job in (light, other):
        queue.add(job)
    queue.finish(heavy, 900 * MS, unfinished=[heavy])
    assert (queue.start_next(0), followers_of(queue, light)) == (light, [])
    queue.remove(other)
    assert followers_of(queue, light) == [heavy]


def test_an_unfinished_job_waits_behind_its_tenants_others():
    queue, (long, short) = mergeable("A", "A")
    assert queue.start_next(10) is long
    queue.finish(long, 20, unfinished=[long])
    assert queue.start_next(20) is short


def test_only_a_job_of_another_kind_overtakes_a_run_of_short_ones():
    queue, (leader, *_) = mergeable(*"ABCDEFGHIJKLMNOP")
    queue.start_next(0)
    followers_of(queue, leader)
    late, other = QueueEntry("Q", 1, 0), QueueEntry("r", 1, 1)
    late.merge_key = "trunk"
    queue.add(late)
    assert queue.start_next(100 * MS) is None
    queue.add(other)
    assert queue.start_next(100 * MS) is other


def test_a_job_that_waits_for_memory_holds_back_none_that_may_have_it():
    queue, (gatherer, holder) = mergeable("A", "B")
    gatherer.waits_for_followers = holder.waits_for_followers = holder.is_resumed = True
    assert queue.start_next(0) is gatherer
    queue.block(gatherer)
    assert queue.start_next(0) is holder


def simulate_keys(clients, threads, merges, seconds=20):
    """Give the first key's share. `clients` has a key and a model for each, which never pauses.

    A run takes 4 ms for each job, and a client a millisecond to send its next.
    """
    queue, left, done, step = FairQueue(threads, 1000), {}, Counter(), MS // 2
    arriving = [(0, client) for client in clients]
    for now in range(0, seconds * 1000 * MS, step):
        while arriving and arriving[0][0] <= now:
            key, model = arriving.pop(0)[1]
            job = QueueEntry(model, 100, now, key)
            job.merge_key = "trunk" if merges else None
            queue.add(job)
        while job := queue.start_next(now):
            while merges and len(job.followers) < (8 if queue.is_ahead(job, now) else 40):
                if not queue.start_follower(job, lambda _: True, now):
                    break
            left[job] = 4 * MS * (1 + len(job.followers))
        progress = step * min(1, threads / max(1, len(queue.running)))
        for job in list(queue.running):
            left[job] -= progress
            members = [job, *job.followers]
            done.update(
                {
                    key: progress * n / len(members)
                    for key, n in Counter(each.group for each in members).items()
                }
            )
            if left[job] <= 0:
                queue.finish(job, now + step)
                arriving += [(now + MS, (each.group, each.tenant)) for each in members]
    return done[clients[0][0]] / done.total()


@pytest.mark.parametrize("merges", [False, True])
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("few", [8, 50])
def test_a_hundred_models_buy_a_key_no_more_time_than_one(few, threads, merges):
    clients = [("few", "only")] * few + [("many", str(n)) for n in range(100)]
    assert 0.4 < simulate_keys(clients, threads, merges, seconds=10) < 0.6


def test_keys_with_one_request_each_share_a_run():
    queue = FairQueue(1, 100)
    for turn in range(3):
        for key in range(turn, 20):
            job = QueueEntry("base", 1, turn * 100 * MS, str(key))
            job.merge_key = "trunk"
            queue.add(job)
        leader = queue.start_next(0)
        assert len(followers_of(queue, leader)) == 19 - turn
        queue.finish(leader, (turn + 1) * 100 * MS)


def test_the_key_that_fills_the_queue_is_refused_however_many_models_it_has():
    queue = FairQueue(1, 6)
    many = [QueueEntry(str(n), 1, n, "many") for n in range(5)]
    for job in [*many, *(QueueEntry("only", 1, 9, "few") for _ in range(2))]:
        queue.add(job)
    queue.start_next(0)
    assert queue.has_room_for("only", "few") and not queue.has_room_for("new", "many")
    queue.add(QueueEntry("only", 1, 9, "few"))
    assert queue.pop_overflow() is many[-1]
