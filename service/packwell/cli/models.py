"""packwell inspect and packwell pack: the commands that read ONNX files offline."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from packwell.cli import cache, output
from packwell.cli.options import (
    EXISTING_FOLDER,
    FILE,
    FINALIZATION,
    json_option,
    option,
    store_option,
)


@click.command()
@click.argument("files", nargs=-1, required=True, type=FILE)
@json_option
def inspect(files: tuple[Path, ...], as_json: bool) -> None:
    """Show what models need, what is unsupported or slow, and what they would share.

    The exit status is 1 if any of them cannot be served.
    """
    from packwell.models import inspection
    from packwell.server.protocol import tensors

    with output.steps("inspect") as progress:
        found = inspection.inspect(files, progress)
    reports = [
        vars(file) | {"inputs": tensors(file.inputs), "outputs": tensors(file.outputs)}
        for file in found.files
    ]
    if as_json:
        output.emit(asdict(found) | {"files": reports})
    else:
        for report in reports:
            _show_file(report, compared=len(reports) > 1)
        click.echo(
            f"In all: {output.size(found.bytes)} of weights, of which "
            f"{output.size(found.distinct_bytes)} would be stored and "
            f"{output.size(found.bytes_shared)} shared"
        )
    if any(file.unsupported for file in found.files):
        sys.exit(1)


@click.command()
@store_option
@option("--models", type=EXISTING_FOLDER, help="A folder of ONNX models to put in the store.")
@option("--finalize", type=FINALIZATION, help="Then finalize every cache.")
@option("--target", "targets", multiple=True, help="A CPU target to pack for; repeatable.")
@json_option
def pack(
    store: Path, models: Path | None, finalize: str | None, targets: tuple[str, ...], as_json: bool
) -> None:
    """Build a store offline, for an image or a volume."""
    from packwell.store import pack as pack_store

    with output.steps("pack") as progress:
        packed = pack_store(store, models, finalize=finalize, targets=targets, progress=progress)
    found = [{"name": m.name, "version": m.version, "action": m.action} for m in packed.models]
    for left_out in (model for model in packed.models if model.reason):
        label = f"{left_out.name}:{left_out.version}"
        click.echo(output.plain(f"{label} is left out: {left_out.reason}"), err=True)
    if as_json:
        caches = cache.as_documents(packed.caches)
        output.emit({"models": found, "targets": packed.targets, "caches": caches})
        return
    output.table(("MODEL", "VERSION", "ACTION"), [list(model.values()) for model in found])
    click.echo()
    cache.show(packed.caches)
    click.echo(f"\nPacked for {', '.join(packed.targets)} in {store}")


def _show_file(report: dict[str, Any], *, compared: bool) -> None:
    lines = [("opset", report["opset"])]
    for side in ("input", "output"):
        lines += [(side, f"{t['name']} {t['datatype']} {t['shape']}") for t in report[f"{side}s"]]
    lines.append(("operators", ", ".join(f"{n} {op}" for op, n in report["operators"].items())))
    lines += [("unsupported", problem) for problem in report["unsupported"]]
    lines += [("rare path", label) for label in report["rare_path"]]
    tables = f" and {report['tables']} tables" * bool(report["tables"])
    lines.append(
        ("weights", f"{output.size(report['bytes'])} in {report['layers']} layers{tables}")
    )
    if compared:
        lines.append(("shared", output.size(report["bytes_shared"])))
    if report["first_difference"]:
        lines.append(("differs at", report["first_difference"]))
    click.echo(output.plain(report["path"]))
    for label, text in lines:
        click.echo(f"  {label:<12} {output.plain(text)}")
    click.echo()
