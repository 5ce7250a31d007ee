"""Defines `packwell push` and `packwell infer`, which call a running server."""

import os
import zipfile
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click

import packwell as pw
from packwell.cli import narrowing, output, results
from packwell.cli.options import (
    FILE,
    calls_server,
    keep_option,
    model_source,
    option,
    precision_option,
    version_or,
)
from packwell.formats.peft.beside import ProblemType
from packwell.formats.peft.files import FILES as ADAPTER_FILES
from packwell.formats.trainer import check_not_trainer_output

if TYPE_CHECKING:
    import numpy as np

_ADAPTER_OPTIONS = {
    "ignore_modules": "--ignore-module",
    "base": "a base",
    "base_version": "a base",
    "labels": "--labels",
    "problem_type": "--problem-type",
    "allow_other_base": "--allow-other-base",
}
_PROBLEM_TYPES = click.Choice(get_args(ProblemType))
_PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")


@click.command()
@click.argument("name")
@click.argument("source", type=model_source)
@option("--cache", help="The weights cache; by default `default`, or an adapter's base's.")
@option(
    "--version",
    type=version_or("next"),
    metavar="N|next",
    help="By default the next, unless the highest is the same. N replaces that version.",
)
@keep_option
@option("--create-only", is_flag=True, help="Fail if the name, or the --version, exists.")
@precision_option("Narrow the weights. An adapter has its base's.")
@option("--base", help="An adapter's base; by default, the model that it names.")
@option("--base-version", type=click.IntRange(1), help="By default, the one that is served.")
@option(
    "--ignore-module",
    "ignore_modules",
    multiple=True,
    metavar="NAME",
    help="An adapter's module that the base need not have whole. It may be repeated.",
)
@option("--labels", metavar="A,B", help="The names of an adapter's labels, in their order.")
@option("--problem-type", type=_PROBLEM_TYPES, help="How an adapter's logits become scores.")
@option("--allow-other-base", is_flag=True, help="Take an adapter that names another Hub model.")
@calls_server
def push(client: "pw.Client", name: str, source: Path | str, as_json: bool, **options: Any) -> None:
    """Upload an ONNX file, a Hugging Face folder, a LoRA adapter's folder, or hf://ORG/NAME.

    A folder's packwell.json gives the options that no flag does.
    """
    for_adapter = {key: value for key in _ADAPTER_OPTIONS if (value := options.pop(key))}
    if labels := for_adapter.get("labels"):
        for_adapter["labels"] = [label.strip() for label in labels.split(",")]
    located = _located(source)
    if any(Path(located, file).is_file() for file in ADAPTER_FILES):
        options = _with_folder_options(source, options | for_adapter, is_adapter=True)
        model = client.push_adapter(name, located, **options)
    elif for_adapter:
        flag = _ADAPTER_OPTIONS[next(iter(for_adapter))]
        what = "is a file" if Path(source).is_file() else "has no adapter_config.json"
        raise pw.InvalidParameter(f"{flag} is for an adapter's folder, and {source} {what}")
    else:
        from packwell.formats.onnx.reader import inline_external_data

        options = _with_folder_options(source, options, is_adapter=False)
        content = inline_external_data(located) if Path(located).is_file() else located
        total = len(content) if isinstance(content, bytes) else None
        with output.progress_bar(
            name, total=total, unit="B", unit_scale=True, unit_divisor=1024
        ) as bar:
            model = client.push_model(name, content, progress=bar.update, **options)
    if as_json:
        output.print_json(model)
    else:
        _print_upload(model)
    if left := model.get("adapters", {}).get("left_behind"):
        label, reason = min(left.items())
        raise pw.InvalidState(
            f"the model is stored, but {len(left)} of its adapters kept their precision, "
            f"such as {label}: {reason}"
        )


def _located(source: Path | str) -> PathLike[str]:
    """Return where a source is on disk, after any download."""
    if isinstance(source, str):
        from packwell.formats.huggingface.sources import open_folder

        return open_folder(source)
    check_not_trainer_output(source)
    return source


def _with_folder_options(
    source: Path | str, flags: dict[str, Any], *, is_adapter: bool
) -> dict[str, Any]:
    """Return the flags that were given, and the other options of a folder's packwell.json."""
    given = {name: value for name, value in flags.items() if value is not None}
    if given.get("precision") == "none":
        given["precision"] = None
    if isinstance(source, str) or not source.is_dir():
        return given
    folder = Path(os.path.abspath(source))  # noqa: PTH100 - A link keeps its own name and parent.
    if not any(os.path.lexists(place / "packwell.json") for place in (folder, folder.parent)):
        return given  # This spares an adapter's push the import of the compiler.
    from packwell.store.repository.folder_options import read_options

    stored = read_options(folder)
    if is_adapter:
        return stored.for_adapter(given)
    return {"precision": stored.whole_model_precision()} | given


def _print_upload(model: dict[str, Any]) -> None:
    cache = model["cache"]
    click.echo(
        f"{model['name']} version {model['version']}: {cache['misses']} layers packed, "
        f"{cache['hits']} already in cache {cache['name']!r}; "
        f"{output.size(cache['bytes_shared'])} of {output.size(cache['bytes'])} shared; "
        f"{output.size(model['bytes_sent'])} sent"
    )
    if not model["ready"]:
        click.echo("It answers no calls: the version policy of its configuration leaves it out")
    elif model["promoted"] not in (None, model["version"]):
        click.echo(
            f"Version {model['promoted']} still answers calls. To release this one: "
            f"packwell promote {model['name']} {model['version']}"
        )
    if precision := model.get("precision"):
        click.echo(f"Precision: {precision}; {narrowing.count_summary(model['narrowed'])}")
    if adapters := model.get("adapters"):
        click.echo(f"Adapters that took this precision: {adapters['followed']}")
    if task := model.get("task"):
        click.echo(output.printable(f"Task: {output.task_summary(task)}"))
    if reason := model.get("only_tensors"):
        click.echo(output.printable(f"It takes only tensors: {reason}"))
    for module in model.get("adapter", {}).get("absent_modules", ()):
        click.echo(f"The base has no module {output.printable(module)}")


@click.command()
@click.argument("name")
@click.argument("file", type=FILE, required=False)
@option("--text", "texts", multiple=True, help="A text. It may be repeated.")
@option("--query", help="Rank the texts by how well they answer this.")
@option(
    "--output",
    "-o",
    "destination",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Save the outputs: one to a .npy file, or all to a .npz file.",
)
@option("--version", type=click.IntRange(1), help="By default, the default version.")
@calls_server
def infer(
    client: "pw.Client",
    name: str,
    file: Path | None,
    texts: tuple[str, ...],
    query: str | None,
    destination: Path | None,
    version: int | None,
    as_json: bool,
) -> None:
    """Run a model on texts or a picture, on a .npy file, or on a .npz file of named inputs."""
    if bool(file) == bool(texts) or (file and query is not None):
        raise click.UsageError("give either a file, or --text with any --query")
    if file and file.suffix.lower() not in _PICTURE_SUFFIXES:
        outputs = _infer_tensors(client, name, version, _load_inputs(file))
    else:
        model = f"{name}:{version}" if version else name
        inputs = [file] if file else list(texts)
        if query is None and _embeds(client, name, version):
            outputs = {"embedding": client.embed(model, inputs).vectors}
        elif destination:
            raise click.UsageError("--output is for tensors and embeddings: use --json")
        else:
            if query is None:
                results.print_labels(client.classify(model, inputs), texts, as_json)
            else:
                results.print_ranks(client.rerank(model, query, texts), texts, as_json)
            return
    _report_outputs(outputs, destination, as_json)


def _report_outputs(
    outputs: "dict[str, np.ndarray]", destination: Path | None, as_json: bool
) -> None:
    from packwell.wire import tensors

    if destination:
        _save_outputs(outputs, destination)
    if not as_json:
        rows = [
            (key, list(array.shape), array.dtype, *_extremes(array))
            for key, array in outputs.items()
        ]
        output.print_table(("OUTPUT", "SHAPE", "DTYPE", "MIN", "MAX", "ARGMAX"), rows)
    elif destination:
        saved = [tensors.describe(key, array.shape, array.dtype) for key, array in outputs.items()]
        output.print_json({"outputs": saved})
    else:
        click.echo(b"".join(tensors.encode({}, "outputs", outputs, binary=()).chunks))


def _embeds(client: "pw.Client", name: str, version: int | None) -> bool:
    return bool(client.model(name, version).get("task", {}).get("kind") == "embedding")


def _infer_tensors(
    client: "pw.Client",
    name: str,
    version: int | None,
    inputs: "np.ndarray | dict[str, np.ndarray]",
) -> "dict[str, np.ndarray]":
    """Run a model on the arrays of a file. Such files lack BF16, so f32 stands in for it."""
    from packwell.wire.datatypes import BFLOAT16

    try:
        specs = client.model(name, version)["inputs"]
    except pw.NotFound:  # It may be an operator.
        specs = []
    if narrow := [spec["name"] for spec in specs if spec["datatype"] == "BF16"]:
        named = inputs if isinstance(inputs, dict) else {specs[0]["name"]: inputs}
        inputs = {
            n: x.astype(BFLOAT16) if n in narrow and x.dtype == "f4" else x
            for n, x in named.items()
        }
    outputs = client.infer(name, inputs, version=version)
    return {n: x.astype("f4") if x.dtype == BFLOAT16 else x for n, x in outputs.items()}


def _load_inputs(file: Path) -> "np.ndarray | dict[str, np.ndarray]":
    import numpy as np

    try:
        loaded = np.load(file)
        return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except (EOFError, ValueError, zipfile.BadZipFile):
        raise pw.InvalidParameter(f"{file} is not a whole .npy or .npz file of numbers") from None


def _save_outputs(outputs: "dict[str, np.ndarray]", destination: Path) -> None:
    """Write all the outputs to a .npz file, or the only one to any other file as .npy."""
    import numpy as np

    if destination.suffix == ".npz":
        # The arguments of numpy.savez would clash with an output named "file".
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
    """Return the table's cells for an array's minimum, its maximum, and where that lies."""
    if not array.size:
        return "", "", ""
    return f"{array.min():g}", f"{array.max():g}", array.argmax()
