"""Declares the flags and the argument types that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from packwell.server.settings import Settings, variable_for

Command = TypeVar("Command", bound=Callable[..., Any])

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
FOLDER = click.Path(file_okay=False, path_type=Path)
EXISTING_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
FINALIZATION = click.Choice(["soft", "hard"])


def option(flag: str, *names: str, **details: Any) -> Callable[[Command], Command]:
    """Declare a flag that can also be set by its PACKWELL_* variable."""
    details.setdefault("envvar", variable_for(flag))
    return click.option(flag, *names, show_envvar=True, show_default=True, **details)


json_option = option("--json", "as_json", is_flag=True, help="Machine-readable output.")
store_option = option(
    "--store", "store_path", type=FOLDER, default=Settings.store, help="The store's folder."
)


def precision_option(help: str) -> Callable[[Command], Command]:
    """Declare --precision. The library checks its value, since importing that would slow --help."""
    return option("--precision", metavar="int8|bf16|none", help=help)


def model_source(text: str) -> object:
    """Convert an argument to the path of a file or a folder, unless it is an `hf://` source."""
    is_remote = str(text).startswith("hf:")
    return text if is_remote else click.Path(exists=True, path_type=Path).convert(text, None, None)
