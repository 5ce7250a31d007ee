import os
import random

import pytest

from packwell.shared_table import SharedLock, SharedTable


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_processes_lose_no_count():
    table, lock, children = SharedTable(100, 1), SharedLock(shared=True), []
    with lock:  # The children must not inherit this process's hold on it.
        pass
    for _ in range(3):
        if (pid := os.fork()) == 0:
            try:
                for turn in range(2000):
                    with lock:
                        table[table.add(f"key {turn % 10}")][0] += 1
            finally:
                os._exit(0)
        children.append(pid)
    for pid in children:
        os.waitpid(pid, 0)
    assert [row for _, row in table.snapshot()] == [[600]] * 10


def test_it_agrees_with_a_dict_until_it_is_full():
    table, expected, rng = SharedTable(20, 1), {}, random.Random(0)
    for _ in range(3000):
        key = f"key {rng.randrange(30)}"
        if rng.random() < 0.3:
            table.remove(table.find(key))
            expected.pop(key, None)
        elif row := table.add(key):
            table[row][0] += 1
            expected[key] = [expected.get(key, [0])[0] + 1]
        else:
            assert len(expected) == 20 and key not in expected
        assert (dict(table.snapshot()), len(table)) == (expected, len(expected))
