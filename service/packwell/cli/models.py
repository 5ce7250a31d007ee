"""Defines `packwell inspect` and `packwell pack`, which read models without a server."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from packwell.cli import cache, narrowing, output
from packwell.cli.options import (
    EXISTING_FOLDER,
    FILE,
    FINALIZATION,
    json_option,
    model_source,
    option,
    precision_option,
    store_option,
)


@click.command()
@click.argument("sources", nargs=-1, required=True, type=model_source)
@precision_option("Show what this precision would narrow.")
@option("--texts", type=FILE, help="Also compare the answers on this file's lines.")
@option("--adapter", type=model_source, metavar="SOURCE", help="Try it under this adapter.")
@option("--allow-other-base", is_flag=True, help="Take an adapter that names another Hub model.")
@json_option
def inspect(sources: tuple[Path | str, ...], as_json: bool, **options: Any) -> None:
    """Show what models need, what is unsupported or slow, and what they would share.

    Each is an ONNX file, a Hugging Face folder or hf://ORG/NAME. The exit status is 1 if any
    of them cannot be served.
    """
    from packwell.server.protocol import tensors
    from packwell.tasks.inspection import inspect_sources

    with output.progress_reporter("inspect") as progress:
        summary = inspect_sources(sources, progress, **options)
    reports = [
        vars(file) | {"inputs": tensors(file.inputs), "outputs": tensors(file.outputs)}
        for file in summary.files
    ]
    if as_json:
        output.print_json(asdict(summary) | {"files": reports})
    else:
        for report in reports:
            _print_report(report, compared=len(reports) > 1)
        title = "In all, with no precision" if options["precision"] else "In all"
        click.echo(
            f"{title}: {output.size(summary.bytes)} of weights, of which "
            f"{output.size(summary.distinct_bytes)} would be stored and "
            f"{output.size(summary.bytes_shared)} shared"
        )
    if any(file.unsupported for file in summary.files):
        sys.exit(1)


@click.command()
@store_option
@option("--models", type=EXISTING_FOLDER, help="A folder of models to put in the store.")
@option("--finalize", type=FINALIZATION, help="Then finalize every cache.")
@option("--target", "targets", multiple=True, help="A CPU target to pack for; repeatable.")
@json_option
def pack(
    store_path: Path,
    models: Path | None,
    finalize: str | None,
    targets: tuple[str, ...],
    as_json: bool,
) -> None:
    """Build a store offline, for an image or a volume."""
    from packwell.store import pack as pack_store

    with output.progress_reporter("pack") as progress:
        packed = pack_store(
            store_path, models, finalize=finalize, targets=targets, progress=progress
        )
    actions = []
    for model in packed.models:
        actions.append({"name": model.name, "version": model.version, "action": model.action})
        if model.reason:
            warning = f"{model.name}:{model.version} is left out: {model.reason}"
            click.echo(output.printable(warning), err=True)
        if model.only_tensors:
            warning = f"{model.name}:{model.version} takes only tensors: {model.only_tensors}"
            click.echo(output.printable(warning), err=True)
    if as_json:
        caches = cache.describe_caches(packed.caches)
        output.print_json({"models": actions, "targets": packed.targets, "caches": caches})
        return
    output.print_table(("MODEL", "VERSION", "ACTION"), [list(row.values()) for row in actions])
    click.echo()
    cache.print_caches(packed.caches)
    click.echo(f"\nPacked for {', '.join(packed.targets)} in {store_path}")


def _print_report(report: dict[str, Any], *, compared: bool) -> None:
    """Print what `inspect` found in one file. `compared` says that there are other files."""
    lines = [(name, report[name]) for name in ("opset", "family") if report[name] is not None]
    if report["task"]:
        lines.append(("task", output.task_summary(report["task"])))
    if report["only_tensors"]:
        lines.append(("only tensors", report["only_tensors"]))
    for side in ("input", "output"):
        lines += [(side, f"{t['name']} {t['datatype']} {t['shape']}") for t in report[f"{side}s"]]
    if operators := report["operators"]:
        lines.append(("operators", ", ".join(f"{n} {op}" for op, n in operators.items())))
    lines += [("unsupported", problem) for problem in report["unsupported"]]
    lines += [("rare path", label) for label in report["rare_path"]]
    weights = f"{output.size(report['bytes'])} in {report['layers']} layers"
    if report["tables"]:
        weights += f" and {report['tables']} tables"
    lines.append(("weights", weights))
    if compared:
        lines.append(("shared", output.size(report["bytes_shared"])))
    if report["first_difference"]:
        lines.append(("differs at", report["first_difference"]))
    if report["narrowing"]:
        lines += narrowing.report_lines(report["narrowing"])
    click.echo(output.printable(report["path"]))
    for label, text in lines:
        click.echo(f"  {label:<12} {output.printable(text)}")
    click.echo()
