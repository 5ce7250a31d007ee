"""Inspects any sources, and adds to the report of each folder what its model is for."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path

from packwell.errors import InvalidParameter, TooLarge, UnsupportedParameter
from packwell.formats.huggingface.folder import LocalFolder
from packwell.formats.huggingface.importer import FolderImporter
from packwell.formats.huggingface.sources import onnx_file, open_folder
from packwell.formats.huggingface.task import Task
from packwell.formats.onnx.reader import import_onnx
from packwell.formats.peft.files import CONFIG as ADAPTER_CONFIG
from packwell.formats.peft.files import check_base
from packwell.formats.reader_files import READER_FILES
from packwell.models.inspection import FileReport, Inspection, inspect
from packwell.models.precision import checked_precision
from packwell.models.shared_import import SharedImport
from packwell.operators import default_pool, find_target
from packwell.progress import Progress
from packwell.tasks.folder_model import describe_task, open_reader
from packwell.tasks.input_file import InputFile
from packwell.tasks.narrowing import PrecisionTrial
from packwell.tasks.onnx_graph import OnnxGraph
from packwell.tasks.text.padded import PaddedTokens


def inspect_sources(
    sources: Sequence[str | PathLike[str]],
    progress: Progress | None = None,
    *,
    precision: str | None = None,
    texts: Path | None = None,
    adapter: str | PathLike[str] | None = None,
    allow_other_base: bool = False,
) -> Inspection:
    """Report on ONNX files, folders and `hf://` sources, and on what they would share.

    With a `precision`, say what that does to each, under any `adapter` and on any file of `texts`.
    """
    trial = _trial(precision, texts, adapter)
    opened = [Path(each) if Path(each).is_file() else _open_model(each) for each in sources]
    if trial and trial.adapter and not allow_other_base:
        for base in (each for each in opened if isinstance(each, LocalFolder)):
            check_base(trial.adapter.settings(ADAPTER_CONFIG), base.repository)
    found = inspect(opened, progress)
    reports = []
    for source, model, report in zip(sources, opened, found.files, strict=True):
        if isinstance(model, LocalFolder) and not report.unsupported:
            report = _with_task(report, model)
        if trial and not report.unsupported:
            report = replace(report, narrowing=asdict(trial.run(model, progress)))
        reports.append(replace(report, path=str(source)))
    return replace(found, files=tuple(reports))


def _trial(
    precision: str | None, texts: Path | None, adapter: str | PathLike[str] | None
) -> PrecisionTrial | None:
    if not (checked := checked_precision(precision)):
        if texts or adapter:
            flag = "--texts" if texts else "--adapter"
            raise InvalidParameter(f"{flag} shows what a precision changes: give --precision too")
        return None
    inputs = InputFile(texts) if texts else None
    return PrecisionTrial(checked, inputs, open_folder(adapter) if adapter else None)


def _open_model(source: str | PathLike[str]) -> LocalFolder:
    folder = open_folder(source)
    if folder.has(ADAPTER_CONFIG):
        base = folder.settings(ADAPTER_CONFIG).get("base_model_name_or_path")
        raise UnsupportedParameter(
            f"{source} holds an adapter, which shares its base's weights, and only whole models "
            f"can be inspected: give its base{f', which it names as {base!r:.200}' if base else ''}"
            ". To try a precision on the adapter, add it as --adapter"
        )
    return folder


def _with_task(report: FileReport, folder: LocalFolder) -> FileReport:
    """Add the task, and the tensors that a server would take. It refuses what a store refuses."""
    task = FolderImporter(folder).task if report.family else None
    if task and task.text:
        padded = PaddedTokens(task)
        report = replace(report, inputs=padded.inputs, outputs=padded.outputs)
    try:
        task = task or _task_of_export(folder)
        return replace(report, task=describe_task(task, open_reader(folder, task)))
    except (InvalidParameter, TooLarge, UnsupportedParameter) as error:
        if report.family and any(map(folder.has, READER_FILES)):
            return replace(report, unsupported=(str(error),))
        return replace(report, only_tensors=str(error))


def _task_of_export(folder: LocalFolder) -> Task:
    graph = import_onnx(folder.path / str(onnx_file(folder)))
    checkpoint = SharedImport(graph, find_target(), default_pool()).checkpoint()
    return OnnxGraph(checkpoint.architecture, folder).task
