"""Registers what the upload of a model holds, whichever form its body has."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO, Any

from packwell.errors import InvalidParameter
from packwell.formats import parts
from packwell.formats.peft import beside
from packwell.formats.peft.files import CONFIG, FILES, PICKLE, WEIGHTS, only_pickled
from packwell.server.http import uploads
from packwell.server.http.body import check_size, media_type
from packwell.server.http.request import HttpRequest
from packwell.server.management.repository import Description
from packwell.store import OPTIONS_FILE, Destination, FolderOptions, Registered, check_name
from packwell.wire import tar

_ADAPTER_OPTIONS = {
    "ignore_modules": "ignore_modules",
    "base": "a base",
    "base_version": "a base",
    "labels": "labels",
    "problem_type": "problem_type",
}

Pushed = tuple[Registered, Description]


@dataclass(frozen=True)
class ModelPush:
    """One PUT of a model. `given` has those of the `FolderOptions` that its query sets."""

    request: HttpRequest
    to: Destination
    given: Mapping[str, Any]

    async def perform(self) -> Pushed:
        """Receive the body, and register it."""
        request, worker = self.request, self.request.worker
        body_type = media_type(request.headers)
        # Whatever can be refused is refused before gigabytes are sent.
        check_name(self.to.name)
        size = uploads.declared_size(request)
        check = await worker.reads.call(worker.store.uploads.check_destination, self.to, size)
        if body_type.startswith("multipart/"):
            files = await uploads.receive_adapter(request)
            return await worker.changes.call(self._put_adapter, files, self.given)
        if body_type != tar.MEDIA_TYPE:
            self._check_no_adapter_options()
        with worker.store.uploads.temporary_file() as file:
            await uploads.receive_into(file, request, check)
            return await worker.changes.call(self._put_file, file, body_type)

    # On the thread that makes changes

    def _put_file(self, file: IO[bytes], body_type: str) -> Pushed:
        management, precision = self.request.management, self.given.get("precision")
        with file:  # Freeing gigabytes of disk would stall the event loop, so it is closed here.
            if body_type == tar.MEDIA_TYPE:
                return self._put_folder(tar.TarFolder(file))
            if body_type == parts.MEDIA_TYPE:
                return management.put_parts(self.to, file, self._max_bytes, precision)
            return management.put_model(self.to, file, precision)

    def _put_folder(self, folder: tar.TarFolder) -> Pushed:
        stored = FolderOptions()
        if OPTIONS_FILE in folder:
            stored = stored.parse(folder.size(OPTIONS_FILE), lambda: folder.read(OPTIONS_FILE))
        if any(name in folder for name in (*FILES, PICKLE)):
            return self._put_adapter(self._adapter_in(folder), stored.for_adapter(self.given))
        self._check_no_adapter_options()
        precision = self.given.get("precision", stored.whole_model_precision())
        return self.request.management.put_archive(self.to, folder, self._max_bytes, precision)

    def _put_adapter(self, files: dict[str, bytes], options: Mapping[str, Any]) -> Pushed:
        to, rest = self.to, dict(options)
        own = files.pop(CONFIG), files.pop(WEIGHTS)
        return self.request.management.put_adapter(
            to.name,
            own,
            beside=beside.with_head(
                files, rest.pop("labels", None), rest.pop("problem_type", None)
            ),
            cache=self.request.query.get("cache"),
            version=to.version,
            create_only=to.create_only,
            keep=to.keep,
            **rest,
        )

    def _adapter_in(self, folder: tar.TarFolder) -> dict[str, bytes]:
        """Return an adapter's files, which stay reserved until the answer."""
        if PICKLE in folder and WEIGHTS not in folder:
            raise only_pickled("the folder")
        if missing := [name for name in FILES if name not in folder]:
            raise InvalidParameter(f"the folder holds an adapter, and {missing[0]} is missing")
        names = [name for name in (*FILES, *beside.NAMES) if name in folder]
        size = sum(map(folder.size, names))
        check_size(size, self.request.worker.settings, "max_request_bytes", "the adapter")
        self.request.reservation.add(size)
        return {name: folder.read(name) for name in names}

    @property
    def _max_bytes(self) -> int:
        return self.request.worker.settings.max_model_bytes

    def _check_no_adapter_options(self) -> None:
        for parameter, option in _ADAPTER_OPTIONS.items():
            if parameter in self.given:
                raise InvalidParameter(
                    f"{option} is for an adapter, whose files come as a multipart form or a tar "
                    "archive"
                )
