"""A change to one name: to its record, and to any of its versions, in one transaction."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from itertools import islice

from packwell.errors import InvalidParameter, InvalidState, NotFound
from packwell.store.configuration.model_config import ModelConfig
from packwell.store.records import Registration, Withheld
from packwell.store.registry import availability
from packwell.store.registry.registry import Registry
from packwell.store.registry.writes import NameUpdate, Stored

_REMEMBERED_PROMOTIONS = 32


class NameChange:
    """Holds what a name is to become. Nothing is written before `commit`, which needs the lock.

    `versions` has all of the name's versions, or, if the change touches `only` some, those and the
    ones that the version policy might admit or drop as a result. A version that a `load` with
    files has set aside, for one of the same number, is kept under the negative of that number.
    """

    def __init__(self, registry: Registry, name: str, only: Collection[int] | None = None) -> None:
        self._registry, self.name = registry, name
        self.record = self._old_record = registry.name_record(name)
        found = registry.stored_versions(name) if only is None else self._affected_by(only)
        self.versions = {each.version: each for each in found}
        self._old = {each.serial: each for each in self.versions.values()}
        self._definitions: dict[int, tuple[str, Collection[str]]] = {}

    @property
    def is_empty(self) -> bool:
        """Whether committing it would change nothing."""
        self._settle()
        versions = {each.serial: each for each in self.versions.values()}
        return self.record == self._old_record and versions == self._old

    @property
    def removed(self) -> set[int]:
        """The serials of the registrations that it deletes or replaces."""
        return self._old.keys() - {each.serial for each in self.versions.values()}

    @property
    def removed_registrations(self) -> list[Registration]:
        return [self._old[serial] for serial in self.removed]

    def put(self, new: Registration, definition: str, blobs: Collection[str]) -> None:
        """Add a version, or replace the one of that number."""
        promoted = None if self.record.overridden else self.record.promoted
        self.versions[new.version] = replace(new, serial=0, promoted=promoted)
        self._definitions[new.version] = definition, blobs

    def claim(self, version: int) -> None:
        """Make a version the name's own, since it was pushed. No later `load` removes it."""
        self._forget_override_of(version)
        if not self.record.overridden:
            self.record = replace(self.record, temporary=())

    def delete(self, versions: Iterable[int]) -> None:
        for version in versions:
            self.versions.pop(version, None)
            self._forget_override_of(version)
            promotions = tuple(pair for pair in self.record.promotions if pair[0] != version)
            highest = max(self.record.highest_deleted, version)
            self.record = replace(self.record, promotions=promotions, highest_deleted=highest)

    def prune(self, keep: int, adding: int | None = None) -> list[int]:
        """Delete the old versions, as if there were one more, and return their numbers.

        The `keep` highest stay. So do the default, those that a policy names, and those that came
        from a model folder or with a `load`.
        """
        if type(keep) is not int or keep < 1:
            raise InvalidParameter(f"keep is {keep!r}; it must be a positive integer")
        record, new = self.record, [adding] if adding else []
        numbers = sorted({*new, *(version for version in self.versions if version > 0)})
        served = [n for n, each in self.versions.items() if each.withheld <= {Withheld.UNLOADED}]
        named = record.config and record.config.policy.specific
        kept = {*numbers[-keep:], *new, *record.temporary, *(named or ())}
        kept.add(record.promoted or max([*served, *new], default=0))
        old = [n for n in numbers if n not in kept and not self.versions[n].from_folder]
        self.delete(old)
        return old

    def promote(self, version: int | None, step: tuple[int, int]) -> None:
        """Make a version the default, or with None the highest. `step` is from and to which."""
        if self.record.overridden:
            raise InvalidState(
                f"the files of a load serve in place of {self.name!r}: load it without files first"
            )
        before, after = step
        promotions = self.record.promotions
        if after > before:
            others = (pair for pair in promotions if pair[0] != after)
            promotions = (*others, (after, before))[-_REMEMBERED_PROMOTIONS:]
        self.record = replace(self.record, promoted=version, promotions=promotions)
        self._settle()
        if version and (chosen := self.versions[version]).withheld - {Withheld.UNLOADED}:
            raise InvalidState(f"model {chosen.label!r} cannot be the default: {chosen.reason}")

    def uncover(self, version: int) -> bool:
        """Drop a `load`'s file in favour of the version that it has set aside, if there is one."""
        if own := self.versions.get(-version):
            self._forget_override_of(version)
            self.versions[version] = replace(own, version=version)
        return own is not None

    def withhold(self, versions: Iterable[int], cause: Withheld, is_withheld: bool = True) -> None:
        """Add a cause for which these versions are not served, or take it away."""
        for version in list(versions):
            self.versions[version] = self.versions[version].withholding(cause, is_withheld)

    def configure(self, config: ModelConfig | None) -> None:
        self.record = replace(self.record, config=config)

    def begin_override(self, numbers: Collection[int]) -> None:
        """Withhold all versions in favour of new ones with these numbers."""
        record = self.record
        own = self._own_versions()
        if own and not record.overridden:
            record = replace(record, overridden=True, own_config=record.config)
        self.record = replace(record, temporary=tuple(sorted({*record.temporary, *numbers})))
        self.withhold(self.versions, Withheld.OVERRIDDEN)
        for number in own.intersection(numbers):
            self.versions[-number] = replace(self.versions.pop(number), version=-number)

    def end_override(self) -> None:
        """Serve the name's own versions again, if it has any, in place of the files of a `load`."""
        record = self.record
        if record.overridden and self._own_versions():
            for number in record.temporary:
                self.versions.pop(number, None)
                if own := self.versions.pop(-number, None):
                    self.versions[number] = replace(own, version=number)
            record = replace(record, config=record.own_config, temporary=())
        self.record = replace(record, overridden=False, own_config=None)
        self.withhold(self.versions, Withheld.OVERRIDDEN, False)

    def check_fits(self, versions: Iterable[int]) -> None:
        """Refuse the change if the policy selects one of these, and it cannot be served."""
        self._settle()
        for each in map(self.versions.__getitem__, versions):
            if Withheld.MISFIT in each.withheld:
                raise InvalidParameter(
                    f"version {each.version} of {self.name!r} does not fit the configuration: "
                    f"{each.misfit}"
                )

    def check_config(self) -> None:
        """Refuse the change unless the configuration holds for the name as a whole."""
        if config := self.record.config:
            candidates = filter(availability.is_candidate, self.versions.values())
            availability.check_policy(config.policy, [each.version for each in candidates])
            self.check_fits(list(self.versions))

    def check_serves(self) -> None:
        """Refuse the change if it leaves no version in service."""
        self._settle()
        if not any(each.loaded for each in self.versions.values()):
            highest = self.versions[max(self.versions)]
            raise NotFound(f"model {highest.label!r} is unavailable: {highest.reason}")

    def commit(self, write: Callable[[NameUpdate], list[Registration]]) -> None:
        """Write the change, and give the new versions their serials."""
        if self.is_empty:
            return
        # Workers keep what they have restored, with its configuration, for as long as its serial.
        is_reconfigured = self.record.config != self._old_record.config
        removed, updated, added = self.removed_registrations, [], []
        for version, each in sorted(self.versions.items()):
            old = self._old.get(each.serial)
            if old is None:
                added.append(Stored(each, *self._definitions[version]))
            elif is_reconfigured or version != old.version:
                removed.append(old)
                added.append(self._registry.stored(each))
            elif each != old:
                updated.append(each)
        record = None if self.record == self._old_record else self.record
        for each in write(NameUpdate(self.name, record, removed, updated, added)):
            self.versions[each.version] = each

    def _settle(self) -> None:
        """Apply the configuration to the versions as they now are."""
        settled = availability.settled(
            self.record.config, self.versions.values(), self.record.promoted
        )
        self.versions = {each.version: each for each in settled}

    def _affected_by(self, touched: Collection[int]) -> list[Registration]:
        """Return these versions, and those that a policy of the latest may then admit or drop."""
        numbers = [*touched, *(-version for version in touched)]
        found = self._registry.stored_versions(self.name, numbers)
        config = self.record.config
        if config and config.policy.latest:
            candidates = filter(availability.is_candidate, self._registry.highest_first(self.name))
            others = (each for each in candidates if each.version not in touched)
            found += islice(others, config.policy.latest)
        return found

    def _own_versions(self) -> set[int]:
        return self.versions.keys() - set(self.record.temporary)

    def _forget_override_of(self, version: int) -> None:
        self.versions.pop(-version, None)
        others = tuple(each for each in self.record.temporary if each != version)
        self.record = replace(self.record, temporary=others)
