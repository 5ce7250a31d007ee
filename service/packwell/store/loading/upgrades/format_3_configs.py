"""Moves the configurations of format 3, which each version kept for itself, to their names."""

import json
from sqlite3 import Connection
from typing import Any

from packwell.store.configuration.model_config import (
    ANY_BATCH,
    ModelConfig,
    TensorConfig,
    VersionPolicy,
    WarmUp,
    WarmUpInput,
)
from packwell.store.registry import availability, rows, sums
from packwell.store.registry.name_record import NameRecord
from packwell.store.registry.rows import Head


def move_to_names(connection: Connection) -> None:
    """Give each name one configuration, and withhold the versions that are outside it."""
    # A damaged row is mended from its copy only later, so either of the two will do here.
    query = "SELECT name FROM {} WHERE instr(summary, '\"config\":')".format
    names = connection.execute(f"{query('registrations')} UNION {query('head_copies')}").fetchall()
    for (name,) in names:
        where = "name = ?", name
        checked = (*rows.heads(connection, *where), *rows.copies(connection, Head, *where))
        heads = {head.version: head for head, is_intact in checked if is_intact}
        if config := _config_of([heads[version] for version in sorted(heads)]):
            rows.set_name(connection, name, NameRecord(config).to_json())
            versions = list(map(rows.registration_of, heads.values()))
            for each in availability.settled(config, versions):
                rows.update(connection, rows.head_of(each))
    if names:
        sums.recount(connection)


def _config_of(heads: list[Head]) -> ModelConfig | None:
    """Take the configuration of the highest version that was within its policy, if any was."""
    stored = [(json.loads(head.summary).get("config"), head) for head in heads]
    configured = [(config, head) for config, head in stored if config]
    if not configured:
        return None
    selected = [(config, head) for config, head in configured if not config["outside_policy"]]
    config, head = (selected or configured)[-1]
    reported, max_batch_size = config["reported"], config.get("max_batch_size", 0)
    first_dim = 1 if max_batch_size else 0  # These shapes included the batch.
    inputs, outputs = config.get("input", {}), config.get("output", {})
    files: dict[str, str] = {}
    warm_ups = tuple(_warm_up(sample, first_dim, files) for sample in config.get("warm_ups", ()))
    return ModelConfig(
        policy=_policy(reported["version_policy"]),
        max_batch_size=0 if max_batch_size == ANY_BATCH else max_batch_size,
        inputs=tuple(_tensor(name, each, first_dim) for name, each in inputs.items()),
        outputs=tuple(_tensor(name, each, first_dim) for name, each in outputs.items()),
        warm_ups=warm_ups,
        platform=reported.get("platform", ""),
        default_model_filename=reported.get("default_model_filename", ""),
        label_files={
            tensor["label_filename"]: "\n".join(tensor["labels"])
            for tensor in outputs.values()
            if "labels" in tensor
        },
        warm_up_files={name: data for data, name in files.items()},
        from_folder=head.file_stats is not None,
    )


def _policy(policy: dict[str, Any]) -> VersionPolicy:
    if "all" in policy:
        return VersionPolicy()
    if "specific" in policy:
        return VersionPolicy(specific=tuple(policy["specific"].get("versions", ())))
    return VersionPolicy(latest=policy.get("latest", {}).get("num_versions") or 1)


def _tensor(name: str, tensor: dict[str, Any], first_dim: int) -> TensorConfig:
    return TensorConfig(
        name=name,
        dims=tuple(tensor["shape"][first_dim:]),
        reshape=tuple(tensor["reshape"][first_dim:]) if "reshape" in tensor else None,
        format=tensor.get("format", ""),
        label_filename=tensor.get("label_filename", ""),
    )


def _warm_up(sample: dict[str, Any], first_dim: int, files: dict[str, str]) -> WarmUp:
    """Convert a sample. `files` gains a name for each distinct run of data."""
    inputs, batch_size = [], 1
    for name, tensor in sample["inputs"].items():
        shape, data = tensor["shape"], tensor["data"]
        if first_dim:
            batch_size = shape[0]
        file = "" if data in ("zero", "random") else files.setdefault(data, str(len(files)))
        inputs.append(WarmUpInput(name, tuple(shape[first_dim:]), "", data == "random", file))
    return WarmUp(sample["name"], sample["count"], batch_size, tuple(inputs))
