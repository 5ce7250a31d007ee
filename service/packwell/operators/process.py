"""Holds what a process's operators and models share: the target, the default pool and counters."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache

from packwell.errors import InvalidParameter
from packwell.locks import fork_safe_lock
from packwell.operators.parameters import whole_number
from packwell_kernels.codegen import code_cache, compiler, numba_support
from packwell_kernels.runtime import thread_pool
from packwell_kernels.targets import (
    DETECTED_TARGETS,
    TARGETS,
    Target,
    TargetError,
    current_target,
    target_named,
)

_MAX_THREADS = 1024

seconds_spent: defaultdict[str, float] = defaultdict(float)
"""The time that this process has spent packing weights, under the key "pack"."""
planned_runs = Counter[str]()
"""The number of runs and setups that had to plan in Python, under the key "planned"."""
compile_listeners = code_cache.compile_listeners
compile_runtime = numba_support.compile_all


class ThreadPool(thread_pool.ThreadPool):
    """Computes on several threads outside the GIL. The count includes the one that calls `run`."""

    def __init__(self, threads: int | None = None) -> None:
        if threads is None:
            threads = thread_pool.cpu_quota()
        super().__init__(whole_number("threads", threads, 1, _MAX_THREADS))


_shared_pool = cache(ThreadPool)
_pool_lock = fork_safe_lock()
os.register_at_fork(after_in_child=_shared_pool.cache_clear)  # a child inherits no workers


def default_pool() -> ThreadPool:
    """Return the process's shared pool, which has a thread for each CPU that it may use."""
    with _pool_lock:
        return _shared_pool()


def find_target(name: str | None = None) -> Target:
    """Return the target of that name, or else this process's."""
    try:
        return current_target() if name is None else target_named(name)
    except TargetError as error:
        raise InvalidParameter(str(error)) from error


def target_name(name: str | None = None) -> str:
    """Return the name of the target that `find_target` gives."""
    return find_target(name).name


def work_seconds() -> dict[str, float]:
    """Return the time that this process has spent packing weights and compiling kernels."""
    return {"pack": seconds_spent["pack"], "compile": compiler.loaded.seconds}


def with_extensions(names: Sequence[str]) -> list[str]:
    """Return these targets, and those that a CPU which runs one of them may prefer to it."""
    preferred = [row.name for row in DETECTED_TARGETS if row.extends in names]
    return [name for name in TARGETS if name in (*names, *preferred)]
