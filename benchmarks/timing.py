"""Times contenders fairly on a machine whose speed drifts."""

import statistics
import time
import timeit
from collections.abc import Callable, Iterable, Mapping, Sequence

_IDLE_SHARE = 0.2
_LONGEST_WAIT = 1.0


def race(
    contenders: Mapping[str, Callable[[], object]], rounds: int = 5, seconds: float = 0.03
) -> dict[str, float]:
    """Return each contender's seconds a call: the median of its best round. Rounds alternate."""
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(rounds):
        for name, call in contenders.items():
            wait_until_idle()
            best[name] = min(best[name], _median(call, seconds))
    return best


def spread(calls: Sequence[Callable[[], object]], seconds: float = 3.0) -> float:
    """Return the slowest call's time over the fastest's. They alternate, so that drift cancels."""
    turns: list[list[float]] = []
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or len(turns) < 9:
        times = [timeit.timeit(call, number=1) for call in calls]
        turns.append([elapsed / sum(times) for elapsed in times])
    shares = [statistics.median(column) for column in zip(*turns, strict=True)]
    return max(shares) / min(shares)


def _median(call: Callable[[], object], seconds: float) -> float:
    call()
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (started := time.perf_counter()) < end or len(times) < 3:
        call()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def wait_until_idle() -> None:
    """Wait for this process's threads to rest. A pool that still spins would slow the next call."""
    deadline = time.perf_counter() + _LONGEST_WAIT
    while time.perf_counter() < deadline:
        used = time.process_time()
        time.sleep(0.01)
        if time.process_time() - used < 0.01 * _IDLE_SHARE:
            return


def threads_label(threads: int) -> str:
    return "1 thread" if threads == 1 else f"{threads} threads"


def summary(ratios: Iterable[float]) -> str:
    values = list(ratios)
    return f"geometric mean {statistics.geometric_mean(values):.2f}, worst {min(values):.2f}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a Markdown table, aligned for a terminal too."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    for first, *others in lines:
        cells = [first.ljust(widths[0]), *map(str.rjust, others, widths[1:])]
        print(f"| {' | '.join(cells)} |", flush=True)
