"""Declares the flags and the argument types that several commands share."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

import packwell as pw
from packwell.errors import NotFound
from packwell.server.settings import Settings, variable_for

if TYPE_CHECKING:
    from packwell.store import Store

Command = TypeVar("Command", bound=Callable[..., Any])

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
FOLDER = click.Path(file_okay=False, path_type=Path)
EXISTING_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
FINALIZATION = click.Choice(["soft", "hard"])


def option(flag: str, *names: str, group: str = "", **details: Any) -> Callable[[Command], Command]:
    """Declare a flag that can also be set by its PACKWELL_* variable, or PACKWELL_GROUP_*."""
    name = flag.partition("/")[0].removeprefix("--")
    details.setdefault("envvar", variable_for(f"{group}_{name}" if group else name))
    return click.option(flag, *names, show_envvar=True, show_default=True, **details)


json_option = option("--json", "as_json", is_flag=True, help="Machine-readable output.")
read_only_option = option("--read-only", is_flag=True, help="Never write to the store.")
store_option = option(
    "--store", "store_path", type=FOLDER, default=Settings.store, help="The store's folder."
)


keep_option = option(
    "--keep",
    type=click.IntRange(1),
    metavar="N",
    help="Delete the old versions: all but the default and the N highest.",
)


def calls_server(command: Callable[..., None]) -> Callable[..., None]:
    """Add the flags of a command that calls a server, whose first argument is then a client."""

    @option("--url", default=f"{Settings.host}:{Settings.port}", help="The server.")
    @option("--token", envvar=["PACKWELL_ADMIN_TOKEN", "PACKWELL_TOKEN"], help="A bearer token.")
    @option("--ca-file", type=FILE, help="The certificate of a private CA, for https.")
    @json_option
    @wraps(command)
    def with_client(url: str, token: str | None, ca_file: Path | None, **arguments: Any) -> None:
        with pw.Client(url, token, ca_file=ca_file) as client:
            command(client, **arguments)

    return with_client


def version_or(word: str) -> Callable[[str], int | str]:
    """Return a type for click that takes a version's number, or this word."""

    def version(text: str) -> int | str:
        if text != word and not (text.isdecimal() and int(text) > 0):
            raise ValueError(f"{text!r} is neither a positive integer nor {word!r}")
        return text if text == word else int(text)

    return version


def precision_option(help: str) -> Callable[[Command], Command]:
    """Declare --precision. The library checks its value, since importing that would slow --help."""
    return option("--precision", metavar="int8|bf16|none", help=help)


def model_source(text: str) -> object:
    """Convert an argument to the path of a file or a folder, unless it is an `hf://` source."""
    is_remote = str(text).startswith("hf:")
    return text if is_remote else click.Path(exists=True, path_type=Path).convert(text, None, None)


def open_store(path: Path, read_only: bool = False) -> "Store":
    """Open a store that exists, with the bucket whose cache it is, if any."""
    from packwell.store import Store, read_identity

    if not Store.exists(path):  # A mistyped path must not create an empty one.
        raise NotFound(f"there is no store in {path}; name one with --store")
    identity = None if read_only else read_identity(path)
    return Store(path, read_only=read_only, remote=identity.url if identity else None)
