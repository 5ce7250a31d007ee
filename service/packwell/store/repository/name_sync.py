"""Brings one name into agreement with its model folder, in one change."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from packwell.errors import Error, InvalidParameter, InvalidState, Unavailable
from packwell.formats.contents import graph_files
from packwell.formats.huggingface.folder import LocalFolder
from packwell.formats.huggingface.reader import CONFIG
from packwell.formats.trainer import checkpoints_hint
from packwell.store.configuration.model_config import ModelConfig
from packwell.store.configuration.triton_config import GivenConfig, TritonConfig
from packwell.store.records import (
    Destination,
    Registration,
    Scanned,
    Withheld,
    check_name,
    check_version,
)
from packwell.store.registrar import Registrar, StagedChange
from packwell.store.registry import availability
from packwell.store.registry.name_change import NameChange
from packwell.store.repository import folder_files
from packwell.store.repository.folder_files import Contents, VersionFile
from packwell.store.repository.model_folders import ModelFolder
from packwell.wire.documents import brief

_VERSION_0 = "versions start at 1; give the folder another number"


class NameSync:
    """Scans the files of one name, and registers those that have changed.

    Without a configuration, each version stands or falls by itself. With one, the versions that
    its policy selects are served together and as it says, or the name stays as it was.
    `folders` has several members only if the repository has the name in several places.
    """

    def __init__(
        self,
        registrar: Registrar,
        name: str,
        folders: Sequence[ModelFolder],
        given: GivenConfig | None,
        *,
        is_load: bool,
    ) -> None:
        self._registrar, self._name, self._folders, self._given = registrar, name, folders, given
        self._is_load = is_load
        self._parsed: TritonConfig | None = None
        self._config: ModelConfig | None = None
        self._files: dict[int, VersionFile] = {}
        self._results: dict[int, Scanned] = {}
        self._selected: set[int] = set()

    def run(self) -> list[Scanned]:
        """Make the change, and return what became of each version. It raises nothing."""
        refusal = ""
        try:
            self._read_folders()
            self._apply()
        except Exception as error:  # Whatever it is, it must not stop the other names.
            refusal = self._refuse(_as_error(error))
        results = [self._results[version] for version in sorted(self._results)]
        if results:
            ignored = tuple(self._parsed.ignored if self._parsed and self._files else ())
            results[0] = replace(results[0], config_error=refusal, ignored_fields=ignored)
        return results

    def _read_folders(self) -> None:
        """Find each version's file, and read the configuration."""
        if not any(map(self._has_files, self._folders)):
            self._note_unsupported()
            return
        self._note_files("")  # So that a bad configuration is reported for each version.
        check_name(self._name, "model name")
        folder = next((each for each in self._folders[1:] if each.has_config), self._folders[0])
        self._parsed = self._given.parsed if self._given else folder.config()
        if not self._parsed:
            return
        if self._given or not folder.is_mount:
            self._parsed.check_name(self._name)
        self._config = (self._given or self._parsed).checked(folder.read)
        if self._parsed.model_file:
            self._note_files(self._parsed.model_file)
        versions = self._results.keys() - {0}
        availability.check_policy(self._config.policy, versions)
        self._selected = self._config.policy.select(versions)

    def _has_files(self, folder: ModelFolder) -> bool:
        named = self._given.parsed.model_file if self._given else ""
        return folder.has_files or bool(named and any(folder.files(named).values()))

    def _note_files(self, named: str) -> None:
        """Choose each version's file, which has the name `named` if that is given."""
        found: dict[int, list[VersionFile]] = defaultdict(list)
        for folder in self._folders:
            for version, paths in folder.files(named).items():
                found[version] += (VersionFile(path, folder.places[version]) for path in paths)
        self._files, self._results = {}, {}
        for version, files in found.items():
            paths = [file.path for file in files]
            self._note(version, "unchanged", paths[0] if paths else None)
            if version == 0:
                self._note(0, "unsupported", reason=_VERSION_0)
            elif not paths:
                lacks = f"file {brief(named)}" if named else "ONNX file"
                self._note(version, "unsupported", reason=f"its folder has no {lacks}")
            elif len(paths) > 1:
                shown = " and ".join(map(str, paths[:4]))
                reason = f"{shown} are each version {version} of {self._name!r}; keep one"
                self._note(version, "failed", error=InvalidParameter(reason))
            else:
                self._files[version] = files[0]

    def _note_unsupported(self) -> None:
        """List a folder that is a model's, and holds no file that can be served."""
        for folder in self._folders:
            places = folder.places
            folder.files()  # A folder that cannot be read is not an empty one.
            if places and (hint := _folder_hint(folder)):
                self._note(max(places), "unsupported", folder.path, reason=hint)
                continue
            reason = "its folder has no ONNX file"
            try:
                config = folder.config()
            except Error as error:
                reason = f"{reason}, and {error}"
            else:
                if config and config.other_runtime:
                    reason = f"it needs Triton's {brief(config.other_runtime)}, and {reason}"
                elif config and config.model_file:
                    reason = f"its folder has no file {brief(config.model_file)}"
                elif not config and places == {1: folder.path}:
                    continue  # It is no model's folder at all.
            reason = f"{reason}; packwell serves only ONNX models, and its own families"
            self._note(max(places), "unsupported", folder.path, reason=reason)

    def _apply(self) -> None:
        """Work the change out without the write lock, and take that only if there is one."""
        preview = self._begin(NameChange(self._registrar.registry, self._name))
        readers = self._readers_of_changed_files(preview)
        self._check_selected_files()
        if not readers:
            self._finish(preview)
            if preview.is_empty:
                return
        with (
            self._registrar.directory.write_lock(frees=not readers),
            self._registrar.changing(self._name) as change,
        ):
            self._begin(change)  # Afresh: another worker may have been here first.
            for version, read in readers.items():
                with self._failing_alone(version):
                    self._stage(change, version, read)
            self._finish(change)

    def _begin(self, change: NameChange) -> NameChange:
        """Undo what was done to the folder's versions over HTTP, and take its configuration."""
        if not self._files:
            return change
        change.end_override()
        stored = change.record.config
        # A restart keeps a configuration that came with a request, unless the folder has one.
        if self._config or self._is_load or (stored and stored.from_folder):
            change.configure(self._config)
        present = [version for version in self._files if version in change.versions]
        for cause in (Withheld.UNLOADED, Withheld.FILE_GONE):
            change.withhold(present, cause, False)
        return change

    def _readers_of_changed_files(self, change: NameChange) -> dict[int, Callable[[], Contents]]:
        """Return a function that reads each version whose files may have changed."""
        registrar, readers = self._registrar, {}
        for version, file in sorted(self._files.items()):
            old = change.versions.get(version)
            with self._failing_alone(version):
                check_version(version)
                if folder_files.looks_unchanged(registrar.registry, old, file):
                    continue
                read = folder_files.reader(registrar, file)
                is_read_only = registrar.directory.scratch
                if is_read_only and old and folder_files.is_registered(registrar, old, read()):
                    continue  # A read-only store cannot note the file's new times.
                registrar.directory.check_writable()
                readers[version] = read
        return readers

    def _stage(self, change: StagedChange, version: int, read: Callable[[], Contents]) -> None:
        """Add a version to the change, unless its files hold what is registered already."""
        registrar, old = self._registrar, change.versions.get(version)
        if folder_files.looks_unchanged(registrar.registry, old, self._files[version]):
            return
        opened, file_stats, cache = contents = read()
        to = Destination(self._name, version, old.cache if old else cache, file_stats=file_stats)
        registrar.place(to, "model")
        if old and folder_files.is_registered(registrar, old, contents):
            change.versions[version] = replace(old, file_stats=file_stats)
        elif old and not (
            old.from_folder or folder_files.only_lacks_side_files(registrar, old, contents)
        ):
            raise InvalidState(
                f"version {version} of {self._name!r} was uploaded and differs from this file; "
                "delete it, or give the file another version"
            )
        else:
            registrar.stage_model(change, to, version, old, opened)
            self._note(version, "replaced" if old else "added")
            fault = str(change.versions[version].parameters.get("only_tensors", ""))
            self._results[version] = replace(self._results[version], only_tensors=fault)
        change.claim(version)

    def _finish(self, change: NameChange) -> None:
        """Withhold the versions whose files are gone, and check what the name would then be."""
        self._check_selected_files()
        failed = {each.version for each in self._results.values() if each.action == "failed"}
        present = failed | self._files.keys()
        gone = {
            version: each
            for version, each in change.versions.items()
            if version > 0 and each.from_folder and version not in present
        }
        for version, each in gone.items():
            if Withheld.FILE_GONE not in each.withheld and version not in self._results:
                self._note(version, "removed")
        change.withhold(gone, Withheld.FILE_GONE)
        self._delete_superseded(change, gone.values())
        if self._config:
            change.check_config()
        elif self._files:
            change.check_fits(version for version in self._files if version in change.versions)

    def _delete_superseded(self, change: NameChange, gone: Iterable[Registration]) -> None:
        """Delete the absent versions below one that was just added: the folder has moved on."""
        added = [each.version for each in self._results.values() if each.action == "added"]
        for each in gone:
            is_superseded = each.version < max(added, default=0) and each.promoted != each.version
            if is_superseded and folder_files.could_bring_back(self._registrar, each):
                change.delete([each.version])

    def _check_selected_files(self) -> None:
        """Refuse the configuration if a version that its policy selects cannot be served."""
        if not self._config:
            return
        for version, result in list(self._results.items()):
            if version in self._selected and (result.error or result.reason):
                error = result.error or InvalidParameter(result.reason)
                raise type(error)(f"version {version}: {error}") from error
            if result.error:  # Triton does not even read a version outside the policy.
                self._results[version] = replace(result, error=None, reason=str(result.error))

    def _refuse(self, error: Error) -> str:
        """Note that nothing was changed. Return the reason, if it is the configuration's fault."""
        for version in self._results or [1]:
            self._note(version, "failed", error=error)
        has_config = self._given or any(folder.has_config for folder in self._folders)
        return str(error) if has_config else ""

    @contextmanager
    def _failing_alone(self, version: int) -> Iterator[None]:
        """Note an error of the block as the failure of one version, and go on."""
        try:
            yield
        except Unavailable:
            raise
        except Exception as error:
            self._note(version, "failed", error=_as_error(error))

    def _note(
        self,
        version: int,
        action: str,
        path: Path | None = None,
        *,
        error: Error | None = None,
        reason: str = "",
    ) -> None:
        if not path and version in self._results:
            path = self._results[version].path
        self._results[version] = Scanned(self._name, version, path, action, error, reason)


def _as_error(error: Exception) -> Error:
    if isinstance(error, Error):
        return error
    if isinstance(error, OSError):
        return InvalidParameter(f"cannot read the model: {error}")
    return Error(f"cannot register the model: {error!r}")


def _folder_hint(folder: ModelFolder) -> str:
    """Say why a Hugging Face folder cannot be served, or return nothing if it is no such folder."""
    place = folder.places[max(folder.places)]
    if folder.has_config or not (place / CONFIG).is_file():
        return checkpoints_hint(place)
    try:
        graph_files(LocalFolder(place))
    except Error as error:
        return str(error)
    return ""
