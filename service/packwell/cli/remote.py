"""packwell push and packwell infer: the commands that call a running server."""

import zipfile
from pathlib import Path
from typing import TYPE_CHECKING

import click

import packwell as pw
from packwell.cli import output
from packwell.cli.options import FILE, Command, json_option, option
from packwell.server.settings import Settings

if TYPE_CHECKING:
    import numpy as np


def _server_options(command: Command) -> Command:
    for add in (
        json_option,
        option("--version", type=click.IntRange(1), help="By default, the highest."),
        option(
            "--token", envvar=["PACKWELL_ADMIN_TOKEN", "PACKWELL_TOKEN"], help="A bearer token."
        ),
        option("--url", default=f"http://{Settings.host}:{Settings.port}", help="The server."),
    ):
        command = add(command)
    return command


@click.command()
@click.argument("name")
@click.argument("file", type=FILE)
@option("--cache", help="The weights cache; by default, `default`.")
@_server_options
def push(
    name: str,
    file: Path,
    cache: str | None,
    url: str,
    token: str | None,
    version: int | None,
    as_json: bool,
) -> None:
    """Upload an ONNX model, with its external data."""
    from packwell.graph import inline_external_data

    content = inline_external_data(file)
    with (
        pw.Client(url, token) as client,
        output.bar(name, total=len(content), unit="B", unit_scale=True, unit_divisor=1024) as bar,
    ):
        model = client.push_model(name, content, cache=cache, version=version, progress=bar.update)
    if as_json:
        output.emit(model)
        return
    used = model["cache"]
    click.echo(
        f"{model['name']} version {model['version']}: {used['misses']} layers packed, "
        f"{used['hits']} already in cache {used['name']!r}; "
        f"{output.size(used['bytes_shared'])} of {output.size(used['bytes'])} shared"
    )


@click.command()
@click.argument("name")
@click.argument("file", type=FILE)
@option(
    "--output",
    "-o",
    "destination",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Save the outputs: one to a .npy file, or all to a .npz file.",
)
@_server_options
def infer(
    name: str,
    file: Path,
    destination: Path | None,
    url: str,
    token: str | None,
    version: int | None,
    as_json: bool,
) -> None:
    """Run a model or an operator on a .npy file, or on a .npz file of named inputs."""
    from packwell.wire import tensors

    with pw.Client(url, token) as client:
        outputs = client.infer(name, _load(file), version=version)
    if destination:
        _save(outputs, destination)
    if not as_json:
        rows = [(key, list(a.shape), a.dtype, *_extremes(a)) for key, a in outputs.items()]
        output.table(("OUTPUT", "SHAPE", "DTYPE", "MIN", "MAX", "ARGMAX"), rows)
    elif destination:
        output.emit(
            {"outputs": [tensors.describe(k, a.shape, a.dtype) for k, a in outputs.items()]}
        )
    else:
        click.echo(b"".join(tensors.encode({}, "outputs", outputs, binary=()).chunks))


def _load(file: Path) -> "np.ndarray | dict[str, np.ndarray]":
    import numpy as np

    try:
        loaded = np.load(file)
        return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except (EOFError, ValueError, zipfile.BadZipFile):
        raise pw.InvalidParameter(f"{file} is not a whole .npy or .npz file of numbers") from None


def _save(outputs: "dict[str, np.ndarray]", destination: Path) -> None:
    import numpy as np

    if destination.suffix == ".npz":
        # Not numpy.savez, whose own arguments would clash with an output named "file".
        with zipfile.ZipFile(destination, "w") as archive:
            for name, array in outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
    elif len(outputs) == 1:
        with destination.open("wb") as file:
            np.save(file, next(iter(outputs.values())))
    else:
        raise pw.InvalidParameter(f"there are {len(outputs)} outputs; name a .npz file for them")


def _extremes(array: "np.ndarray") -> tuple[object, ...]:
    return (f"{array.min():g}", f"{array.max():g}", array.argmax()) if array.size else ("",) * 3
