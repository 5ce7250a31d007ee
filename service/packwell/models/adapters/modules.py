"""Finds an adapter's modules in its base, and refuses an adapter that would be applied in part."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from packwell.errors import UnsupportedParameter
from packwell.formats.peft.adapter import Adapter
from packwell.graph.module_paths import enclosing_paths, has_part, match_modules
from packwell.graph.origins import ModuleRecord, Origins
from packwell.operators import TensorSpec

_CROSS_ATTENTION = re.compile("encoder_attn|cross_?attention|cross_attn|EncDecAttention")
_MOST_REASONS, _MOST_NAMES = 6, 24  # in a message


class FoundModules(NamedTuple):
    """The base's records of the adapter's modules, and the modules that the base lacks."""

    present: dict[str, ModuleRecord[int]]
    absent: tuple[str, ...]


def find_modules(
    adapter: Adapter, origins: Origins[int], inputs: Sequence[TensorSpec]
) -> FoundModules:
    """Match the adapter with the base. Every module must be found whole, unless it is ignored."""
    wanted, records = adapter.modules, origins["modules"]
    ignored = set(filter(adapter.ignores, wanted))
    other_towers = _other_towers(records, inputs)

    def may_lose(prefix: str) -> bool:
        is_another_towers = not other_towers.isdisjoint(re.split("[._]", prefix))
        return not is_another_towers and not adapter.ignores(prefix.rstrip("."))

    matched = match_modules(wanted, records, ignored, may_lose)
    paths = {name: path for name, path in matched.items() if _is_same(name, records[path])}
    adapted, problems = set(paths.values()), {}
    unsaved = _unsaved_neighbours(adapter, paths, records)
    for name in wanted:
        if name in paths:
            problem = _problem(records[paths[name]], name in adapter.saved, adapted, origins)
            if not problem and name in unsaved:
                problem = f"the module that it is saved with lacks the base's {unsaved[name]!r}"
        else:
            problem = _absence(name, origins)
        if problem and name not in ignored:
            problems[name] = problem
    refuse_modules(problems)
    present = {name: records[path] for name, path in paths.items()}
    return FoundModules(present, tuple(sorted({*wanted} - paths.keys())))


def refuse_modules(problems: Mapping[str, str]) -> None:
    """Raise an error that lists these modules under their problems, if there are any."""
    if not problems:
        return
    by_problem = defaultdict(list)
    for name, problem in problems.items():
        by_problem[problem].append(name)
    lines = [f"{_listed(names)}: {problem}" for problem, names in by_problem.items()]
    if others := [name for names in list(by_problem.values())[_MOST_REASONS:] for name in names]:
        lines[_MOST_REASONS:] = [f"{_listed(others)}: likewise"]
    raise UnsupportedParameter(
        f"the adapter cannot be applied whole to this base. {'; '.join(lines)}. "
        "Export the model that the adapter was trained on, and use the file as it was before any "
        "optimizer; or merge the adapter into its base, and export that. To serve it although "
        "these modules may keep the base's weights, name them with --ignore-module (ignore_modules)"
    )


def _other_towers(paths: Collection[str], inputs: Sequence[TensorSpec]) -> set[str]:
    """Return the words for the parts of a larger model that this graph cannot be.

    One tower that is exported alone has the same paths as the model's other towers.
    """
    kinds = {spec.dtype.kind for spec in inputs}
    is_decoder = any(_CROSS_ATTENTION.search(path) for path in paths)
    words = {"encoder" if is_decoder else "decoder"}
    if "f" not in kinds:
        words |= {"audio", "image", "speech", "vision", "visual"}
    if kinds == {"f"}:
        words.add("text")
    return words


def _unsaved_neighbours(
    adapter: Adapter, paths: Mapping[str, str], records: Mapping[str, ModuleRecord[int]]
) -> dict[str, str]:
    """For each part of a module that is saved whole, return a part that only the base has."""
    missing, adapted = dict[str, str](), set(paths.values())
    for path, record in records.items():
        if path not in adapted and ("layers" in record or record.get("parameters")):
            missing |= dict.fromkeys(enclosing_paths(path), path)
    found = {}
    for name, whole in adapter.saved_within.items():
        if name in paths and (other := missing.get(paths[name].removesuffix(name[len(whole) :]))):
            found[name] = other
    return found


def _is_same(name: str, record: ModuleRecord[int]) -> bool:
    """Return whether the names of a module's parameters allow it to be the adapter's module."""
    full_path = record.get("full_path", name)
    return f".{full_path}".endswith(f".{name}") or name.endswith(f".{full_path}")


def _problem(
    record: ModuleRecord[int], is_saved: bool, adapted: set[str], origins: Origins[int]
) -> str | None:
    """Say why a change to a module might miss one of its uses, or return None."""
    if "problem" in record:
        return record["problem"]
    if is_saved and "problem_if_saved" in record:
        return record["problem_if_saved"]
    namesakes = origins["namesakes"][record["namesakes"]] if "namesakes" in record else []
    # A path that the adapter has too is a module of its own.
    if other := next((path for path in namesakes if path not in adapted), None):
        return f"{other!r} has the same weight, and may be another call of it"
    return None


def _absence(name: str, origins: Origins[int]) -> str | None:
    """Say why it matters that a module was not found, or return None if it does not."""
    if origins["has_unnamed_layers"]:
        return "it is not in the base, or is among its nodes that name no module"
    # An encoder's pooler is often trained along with the rest, though no output depends on it.
    if has_part(name, "pooler") and not any(has_part(p, "pooler") for p in origins["modules"]):
        return None
    return "it is not in the base under that name"


def _listed(names: list[str]) -> str:
    listed, more = ", ".join(map(repr, names[:_MOST_NAMES])), len(names) - _MOST_NAMES
    return f"{listed} and {more} more" if more > 0 else listed
