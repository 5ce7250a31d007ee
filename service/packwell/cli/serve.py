"""Defines `packwell serve`, whose flags and variables are made from the fields of `Settings`."""

import os
import signal
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import Field, fields
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import click

from packwell.cli.options import (
    EXISTING_FOLDER,
    FOLDER,
    Command,
    json_option,
    option,
    precision_option,
)
from packwell.errors import InvalidParameter
from packwell.server import logs
from packwell.server.settings import NEVER_EMPTY, Settings, flag_for, variable_for


def _type_arguments(setting: Field[Any]) -> dict[str, Any]:
    """Return the arguments of `click.option` that say which values a setting takes."""
    rules = setting.metadata
    if setting.type is bool:
        return {"is_flag": True}
    if "min" in rules:
        return {"type": click.IntRange(rules["min"], rules.get("max")), "metavar": "N"}
    if "choices" in rules:
        return {"type": click.Choice(rules["choices"])}
    if "folder" in rules:
        return {"type": EXISTING_FOLDER if "exists" in rules else FOLDER}
    if "file" in rules:  # The server says what is wrong with the file, in one line.
        return {"type": click.Path(readable=False, path_type=Path), "metavar": "FILE"}
    return {"type": str}


def _settings_options(command: Command) -> Command:
    """Add a flag for each field of `Settings`."""
    for setting in reversed(fields(Settings)):
        details = {"default": setting.default, "help": setting.metadata["help"]}
        command = option(flag_for(setting.name), **details, **_type_arguments(setting))(command)
    return command


def _by_name(arguments: tuple[str, ...]) -> dict[str, str]:
    """Read each `NAME=SOURCE`. A bare source is named by its last part."""
    sources: dict[str, str] = {}
    for argument in arguments:
        name, is_named, source = argument.partition("=")
        if not is_named or "/" in name:
            source = argument
            path = source.partition("@")[0] if source.startswith("hf:") else source
            name = Path(path).absolute().name.removesuffix(".onnx")
        if sources.setdefault(name, source) != source:
            raise InvalidParameter(f"two models are named {name!r}: write --model NAME=SOURCE")
    return sources


def _store_models(settings: Settings, sources: dict[str, str], precision: str | None) -> None:
    from packwell.store import provide

    provide(
        settings.store,
        sources,
        read_only=settings.read_only,
        precision=precision,
        remote=settings.remote,
    )


@click.command()
@option(
    "--model",
    "sources",
    multiple=True,
    metavar="[NAME=]SOURCE",
    help="An ONNX file, a Hugging Face folder or hf://ORG/NAME to store. It may be repeated.",
)
@precision_option("Narrow the weights of each --model.")
@_settings_options
@json_option
def serve(sources: tuple[str, ...], precision: str | None, as_json: bool, **values: Any) -> None:
    """Run the service."""
    if precision is not None and not sources:
        raise InvalidParameter(
            "--precision is for --model. Other models get theirs from `packwell push --precision`, "
            "or in --models from a packwell.json"
        )
    for name in NEVER_EMPTY:
        # click takes an empty variable for an unset one: a missing value would open the server.
        if values[name] is None:
            values[name] = os.environ.get(variable_for(name))
    settings = Settings(**values)
    logs.configure(settings.log_level, as_json=as_json)
    if sources:
        # Another process does this, since workers cannot be forked from one that has threads.
        with ProcessPoolExecutor(1, get_context("fork")) as process:
            process.submit(_store_models, settings, _by_name(sources), precision).result()
    # This serves until the server handles SIGTERM. A container's first process would ignore it.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    # numpy's BLAS does none of the work here, but would start a spinning thread for each core.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from packwell.server.process import launch

    sys.exit(launch.serve(settings))
