"""Decides which versions of a name are served, from its version policy and its configuration."""

from collections.abc import Collection

from packwell.errors import InvalidParameter
from packwell.store.configuration.model_config import ModelConfig, VersionPolicy
from packwell.store.records import Registration, Withheld


def is_candidate(registration: Registration) -> bool:
    """Return whether the version policy counts a version. An unloaded one keeps its place."""
    absent = {Withheld.FILE_GONE, Withheld.OVERRIDDEN}
    return registration.version > 0 and absent.isdisjoint(registration.withheld)


def settled(
    config: ModelConfig | None, versions: Collection[Registration], promoted: int | None = None
) -> list[Registration]:
    """Return the versions under `config`, withheld where they are outside it or do not fit it.

    A policy of the latest versions also serves the `promoted` one, so that it outlasts pushes.
    """
    policy = config.policy if config else VersionPolicy()
    candidates = {each.version for each in versions if is_candidate(each)}
    selected = policy.select(candidates) | (candidates & {promoted} if policy.latest else set())
    found = []
    for each in versions:
        each = each.with_config(config)
        is_selected = each.version in selected
        each = each.withholding(Withheld.OUTSIDE_POLICY, is_candidate(each) and not is_selected)
        found.append(each.withholding(Withheld.MISFIT, is_selected and bool(each.misfit)))
    return found


def check_policy(policy: VersionPolicy, versions: Collection[int]) -> None:
    """Refuse a policy that names a version which is not among `versions`."""
    if absent := set(policy.specific or ()).difference(versions):
        raise InvalidParameter(f"version_policy names version {min(absent)}, which is missing")
