"""Stores the models that `serve --model` names."""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from packwell.errors import Unavailable
from packwell.formats.contents import read_folder
from packwell.models.precision import Precision, checked_precision
from packwell.store.adapters import follow_base
from packwell.store.loading.sources import OpenSource
from packwell.store.principals import UNRESTRICTED
from packwell.store.records import DEFAULT_CACHE, Destination, Registered, Registration, check_name
from packwell.store.registrar import Registrar
from packwell.store.repository import folder_files, folder_options
from packwell.store.store import Store
from packwell.store.upstream import retried

_MOST_PROVIDED = 8


def provide(
    path: str | os.PathLike[str],
    sources: Mapping[str, str],
    *,
    read_only: bool = False,
    precision: str | None = None,
    remote: str | None = None,
) -> None:
    """Add each source as its name's next version, unless it is the highest or was provided before.

    So no files are replaced, and a restart undoes no push. A name that is stored also does without
    a download that fails. A stored version keeps its precision, unless `precision` or its folder's
    options name another.
    """
    checked_precision(precision)
    with Store(path, read_only=read_only, remote=remote) as store:
        for name, source in sources.items():
            check_name(name)
            try:
                opened = _open_source(store, source)
            except Unavailable:
                if store.catalogue.versions(name):
                    continue
                raise
            given = precision or _precision_in(Path(source))
            if put := _provide(store, name, opened, given):
                follow_base(store.registrar, put.registration)
            elif not _is_highest(store, name, opened):
                logging.getLogger("packwell").warning(
                    "%s has had %s before, and keeps its later version: `packwell rollback` "
                    "goes back",
                    name,
                    source,
                )
            if not read_only and not _was_provided(store, name, opened):
                _note_provided(store.registrar, name, opened.digest)


@retried
def _provide(store: Store, name: str, opened: OpenSource, given: str | None) -> Registered | None:
    registrar, precision = store.registrar, checked_precision(given)

    def destination() -> Destination | None:
        last = store.registrations("model", name)[-1] if store.catalogue.versions(name) else None
        is_known = _was_provided(store, name, opened)
        is_narrowed_anew = given and last and precision != last.precision
        if is_known and not is_narrowed_anew:
            return None
        if last and _has_files(registrar, last, opened):
            return Destination(name, last.version, last.cache) if is_narrowed_anew else None
        cache = last.cache if last else DEFAULT_CACHE
        return None if is_known else Destination(name, "next", cache)

    if not destination():
        return None
    blobs = dict(opened.blobs.sources)
    try:
        with registrar.locked_for(UNRESTRICTED, name):
            to = destination()  # Another host may have been quicker.
            return registrar.put_model(to, opened.with_precision(precision)) if to else None
    finally:
        opened.blobs.sources.update(blobs)  # for another try


def _was_provided(store: Store, name: str, opened: OpenSource) -> bool:
    provided = store.registrar.registry.name_record(name).provided
    # During a rollout, a host with the earlier files may restart after one with the new.
    return opened.digest in (provided if store.replica else provided[-1:])


@retried
def _note_provided(registrar: Registrar, name: str, digest: str) -> None:
    with registrar.locked_for(UNRESTRICTED, name), registrar.changing(name, ()) as change:
        earlier = [each for each in change.record.provided if each != digest]
        change.record = replace(change.record, provided=(*earlier, digest)[-_MOST_PROVIDED:])


def _is_highest(store: Store, name: str, opened: OpenSource) -> bool:
    """Return whether the highest version has these files. It asks no bucket, which may be down."""
    last = store.registrations(name=name)[-1]
    return last.digest == opened.with_precision(last.precision).digest


def _has_files(registrar: Registrar, model: Registration, opened: OpenSource) -> bool:
    return registrar.definitions.has_source(model, opened.with_precision(model.precision))


def _precision_in(folder: Path) -> Precision | None:
    return folder_options.read_options(folder).whole_model_precision() if folder.is_dir() else None


def _open_source(store: Store, source: str) -> OpenSource:
    if Path(source).is_file():
        return OpenSource.of_onnx(store.registrar.blobs, folder_files.read(Path(source))[0])
    return OpenSource.of_contents(store.registrar.blobs, read_folder(source))
