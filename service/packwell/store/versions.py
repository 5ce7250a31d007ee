"""Chooses the version of a model that answers calls, gives versions back, and deletes old ones."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from packwell.errors import InvalidState, NotFound
from packwell.store.principals import UNRESTRICTED, Principal
from packwell.store.pushed_files import PushedFiles, read_pushed_files
from packwell.store.records import Registration, RegistrationRemoved, Withheld, check_name
from packwell.store.registrar import Registrar
from packwell.store.upstream import retried
from packwell.wire.documents import Reserve, uncounted


class Versions:
    """Changes a name's default version, which answers the calls that name none.

    It is the highest in service, unless another has been promoted. `by` must own the name.
    """

    def __init__(self, registrar: Registrar) -> None:
        self._registrar, self._registry = registrar, registrar.registry

    def promote(self, name: str, version: int | None, by: Principal = UNRESTRICTED) -> Registration:
        """Make a version the default, or with None the highest from now on. Return that one."""
        return self._set_default(name, lambda: version, by)

    def rollback(self, name: str, by: Principal = UNRESTRICTED) -> Registration:
        """Promote the version that answered before the default did, and return it."""
        return self._set_default(name, lambda: self._version_before(name), by)

    def before_default(self, name: str, by: Principal = UNRESTRICTED) -> int:
        """Return the number of the version that `rollback` would promote now."""
        _check_owned(name, by)
        return self._registrar.upstream.looking_first(lambda: self._version_before(name))

    @retried
    def prune(self, name: str, keep: int, by: Principal = UNRESTRICTED) -> list[int]:
        """Delete all but the default and the `keep` highest versions. Return their numbers."""
        _check_owned(name, by)
        with self._registrar.locked_for(by, name, frees=True):
            self._registry.named(name, "model")
            with self._registrar.changing(name) as change:
                return change.prune(keep)

    def files(
        self,
        name: str,
        version: int | None = None,
        by: Principal = UNRESTRICTED,
        reserve: Reserve = uncounted,
    ) -> PushedFiles:
        """Return the files of a version as they were pushed, by default those of the default."""
        _check_owned(name, by)
        read = partial(read_pushed_files, self._registrar, name, version, reserve)
        return self._registrar.upstream.looking_first(read)

    @retried
    def _set_default(
        self, name: str, choose: Callable[[], int | None], by: Principal
    ) -> Registration:
        _check_owned(name, by)
        self._registrar.directory.check_writable()
        self._registrar.upstream.catch_up()
        if version := choose():
            self._check_loads(self._registry.named(name, "model", version)[0])
        with self._registrar.locked_for(by, name, frees=True):
            current, version = self._current(name), choose()
            touched = {current.version, version or current.version}
            if version:
                self._registry.named(name, "model", version)
            with self._registrar.changing(name, touched) as change:
                highest = max(self._registry.versions(name))
                change.promote(version, (current.version, version or highest))
            with suppress(NotFound):  # Another host may have deleted it since.
                if not version:
                    return self._registry.default_version(name)
            return replace(change.versions[version or current.version], promoted=version)

    def _current(self, name: str) -> Registration:
        """Return the default version, even if that is out of service."""
        promoted = self._registry.name_record(name).promoted
        found = self._registry.named(name, "model", promoted)[0] if promoted else None
        return found or self._registry.default_version(name, "model")

    def _version_before(self, name: str) -> int:
        """Return the version that the default was promoted over, or else the next one below."""
        current = self._current(name)
        replaced = dict(self._registry.name_record(name).promotions).get(current.version)
        lower = [number for number in self._registry.versions(name) if number < current.version]
        if replaced:
            lower = [number for number in lower if number <= replaced]
        if not lower:
            raise InvalidState(
                f"model {name!r} has no version that answered before {current.version}: "
                "promote the one that you want"
            )
        return lower[-1]

    def _check_loads(self, registration: Registration) -> None:
        """Raise if a version could answer no call. The write lock must be free."""
        if registration.loaded:
            self._registrar.loaded_models.get(registration.name, registration.version)
        elif registration.withheld == {Withheld.OUTSIDE_POLICY}:
            with suppress(RegistrationRemoved):
                self._registrar.restore(registration)


def _check_owned(name: str, by: Principal) -> None:
    check_name(name)
    by.check_owns(name, "model")
