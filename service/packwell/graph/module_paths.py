"""Matches an adapter's modules with a graph's, whose paths a wrapper lengthens or shortens."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator

from packwell.errors import InvalidParameter


def match_modules(
    wanted: Collection[str],
    present: Collection[str],
    optional: Collection[str] = (),
    may_lose: Callable[[str], bool] = lambda _: True,
) -> dict[str, str]:
    """Return the graph's path for each of the `wanted` paths that is `present`.

    All gain or lose the same prefix: the one that matches most of those that are not `optional`.
    """
    required = [path for path in wanted if path not in optional]
    votes = _prefix_votes(required, present, may_lose) or _prefix_votes(wanted, present, may_lose)
    if not votes:
        raise InvalidParameter(
            f"the adapter matches no module of the base: it has {_example(wanted)}, "
            f"and the base has {_example(present)}"
        )
    best = votes.most_common(2)
    (lost, added), most = best[0]
    if len(best) == 2 and best[1][1] == most:
        ways = (f"without {old!r}" if old else f"under {new!r}" for (old, new), _ in best)
        raise InvalidParameter(
            f"the adapter matches the base ambiguously: {_example(wanted)} fit {' and '.join(ways)}"
        )
    moved = {path: added + path.removeprefix(lost) for path in wanted if path.startswith(lost)}
    return {path: in_graph for path, in_graph in moved.items() if in_graph in present}


def has_part(path: str, name: str) -> bool:
    """Return whether a name is one part of a dotted path, or several in a row."""
    return f".{name}." in f".{path}."


def enclosing_paths(path: str) -> Iterator[str]:
    """Yield the paths of the modules round a module, from the innermost on."""
    while path:
        path = path.rpartition(".")[0]
        yield path


def _prefix_votes(
    wanted: Collection[str], present: Collection[str], may_lose: Callable[[str], bool]
) -> Counter[tuple[str, str]]:
    """Count the paths that match for each prefix that they could lose, or gain."""
    by_suffix = defaultdict(list)
    for path in sorted(present):
        for prefix, suffix in _cuts(path):
            by_suffix[suffix].append(prefix)
    votes = Counter(("", added) for path in wanted for added in by_suffix.get(path, ()))
    cuts = (cut for path in wanted for cut in _cuts(path))
    votes.update(
        (lost, "") for lost, suffix in cuts if lost and suffix in present and may_lose(lost)
    )
    return votes


def _cuts(path: str) -> Iterator[tuple[str, str]]:
    """Yield each way to cut a path into a prefix, which is empty or ends in a dot, and the rest."""
    starts = [0, *(place + 1 for place, letter in enumerate(path) if letter == ".")]
    return ((path[:start], path[start:]) for start in starts)


def _example(paths: Collection[str]) -> str:
    return f"modules such as {max(sorted(paths), key=len)!r}" if paths else "no named modules"
