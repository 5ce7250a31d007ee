"""Matches the keys of an adapter's `rank_pattern` and `alpha_pattern` with its modules.

They are regular expressions, and one that backtracks can hold the GIL for ever. So unless they are
plain names, this file runs as a process of its own, which has a limit on its CPU time. That process
imports nothing of packwell, which keeps its start short.
"""

import json
import re
import resource
import subprocess
import sys
from collections.abc import Sequence

CPU_SECONDS = 1

_PLAIN_NAME = re.compile(r"\^?(\w|\\?\.){0,300}\$?")


def first_matches(patterns: Sequence[str], modules: Sequence[str]) -> list[int | None]:
    """Return for each module the place of the first pattern that matches its end, as in PEFT.

    Raise `re.error` for a pattern that is not valid, and `TimeoutError` if they take too long.
    """
    if all(map(_PLAIN_NAME.fullmatch, patterns)):
        return _first_matches(patterns, modules)
    request = json.dumps([list(patterns), list(modules)]).encode()
    command = [sys.executable, "-I", "-S", __file__]
    done = subprocess.run(command, input=request, capture_output=True, check=False)
    if done.returncode:
        raise TimeoutError
    answer = json.loads(done.stdout)
    if isinstance(answer, dict):
        raise re.error(answer["reason"], patterns[answer["place"]])
    return list(answer)


def _expression(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(.*\.)?({pattern})$")


def _first_matches(patterns: Sequence[str], modules: Sequence[str]) -> list[int | None]:
    expressions = list(map(_expression, patterns))
    return [
        next((place for place, each in enumerate(expressions) if each.match(module)), None)
        for module in modules
    ]


def _answer(patterns: Sequence[str], modules: Sequence[str]) -> object:
    for place, pattern in enumerate(patterns):
        try:
            _expression(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            return {"place": place, "reason": getattr(error, "msg", str(error))}
    return _first_matches(patterns, modules)


if __name__ == "__main__":
    # With the hard limit as low as the soft one, the process is killed and leaves no core.
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_DATA, (1 << 27, 1 << 27))
    json.dump(_answer(*json.load(sys.stdin)), sys.stdout)
