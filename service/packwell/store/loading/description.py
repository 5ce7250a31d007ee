"""Describes a loaded operator or model in the fields of its registration."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import chain, repeat

from packwell.cache import Entry
from packwell.models import Model
from packwell.operators import Operator
from packwell.store.loading.definitions import Definition, ModelDefinition, OperatorDefinition
from packwell.store.records import EntryUse, Registration
from packwell.tasks.folder_model import FolderModel, describe_task


def entries_of(runner: Operator | Model) -> tuple[Entry, ...]:
    """Return all the cache entries that it reads, in the order of a registration's `uses`."""
    return runner.entries + runner.tables if isinstance(runner, Model) else runner.entries


def described(
    registration: Registration, runner: Operator | Model, definition: Definition
) -> Registration:
    """Return the registration with the type, the tensors and the entries of what was loaded."""
    registration = replace(
        registration, inputs=runner.inputs, outputs=runner.outputs, entries=_uses(runner.entries)
    )
    if isinstance(definition, OperatorDefinition):
        parameters = definition.parameters
        return replace(registration, kind="operator", type=definition.type, parameters=parameters)
    assert isinstance(runner, Model)
    return replace(
        registration,
        kind="model",
        type=definition.source.format,
        parameters=_parameters(runner, definition),
        defaults=runner.defaults,
        tables=_uses(runner.tables),
    )


def with_hits_of(old: Registration, new: Registration) -> Registration:
    """Return `new` with the hits and misses of `old`. An entry that `old` lacks is a hit."""

    def uses(before: Iterable[EntryUse], now: Iterable[EntryUse]) -> tuple[EntryUse, ...]:
        hits = chain((use.hit for use in before), repeat(True))
        return tuple(use._replace(hit=hit) for use, hit in zip(now, hits, strict=False))

    return replace(new, entries=uses(old.entries, new.entries), tables=uses(old.tables, new.tables))


def _uses(entries: Iterable[Entry]) -> tuple[EntryUse, ...]:
    return tuple(EntryUse(entry.key, entry.nbytes, entry.hit) for entry in entries)


def _parameters(model: Model, definition: ModelDefinition) -> dict[str, object]:
    parameters: dict[str, object] = {}
    if model.rare_path:
        parameters["rare_path"] = list(model.rare_path)
    if model.precision:
        parameters |= {"precision": model.precision, "narrowed": model.narrowed}
    if isinstance(model, FolderModel) and model.has_reader:
        parameters["task"] = describe_task(*model.task_and_reader())
    elif isinstance(model, FolderModel) and model.reader_fault:
        parameters["only_tensors"] = model.reader_fault
    if adapter := definition.source.adapter:
        parameters["adapter"] = {
            "base": adapter.base,
            "base_version": adapter.base_version,
            "absent_modules": list(model.absent_modules),
        }
    return parameters
