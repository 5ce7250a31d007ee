"""`Encoder` takes texts or pictures to the model of a Hugging Face folder."""

from collections.abc import Sequence
from functools import partial
from os import PathLike
from typing import Any

from packwell.cache import EntrySource
from packwell.errors import UnsupportedParameter
from packwell.formats.contents import side_files
from packwell.formats.huggingface.folder import Folder, LayeredFolder, LocalFolder, StoredFolder
from packwell.formats.huggingface.sources import onnx_file, open_folder
from packwell.formats.onnx.reader import import_onnx
from packwell.formats.peft.adapter import Adapter, AdapterSource
from packwell.formats.peft.beside import LABELS, inherited, read_beside
from packwell.formats.peft.files import CONFIG, check_base
from packwell.models.folders import folder_checkpoint
from packwell.models.precision import Precision, checked_precision
from packwell.models.shared_import import SharedImport
from packwell.operators import ThreadPool, default_pool, find_target
from packwell.tasks.folder_model import FolderModel
from packwell.tasks.limits import Limits
from packwell.tasks.pipeline import Pipeline


class Encoder(Pipeline):
    """A model that embeds, classifies or ranks. Any number of threads may call it at once.

    `source` is a folder, or `hf://ORG/NAME[@REVISION]`. So is `adapter`, which PEFT saved for that
    model; with `allow_other_base` it may name another. `labels` replaces the names of the labels.
    `precision` narrows the weights. The other keywords are the limits of a call.
    """

    def __init__(
        self,
        source: str | PathLike[str],
        *,
        adapter: str | PathLike[str] | None = None,
        allow_other_base: bool = False,
        labels: Sequence[str] | None = None,
        precision: Precision | None = None,
        cache: EntrySource | None = None,
        pool: ThreadPool | None = None,
        max_inputs: int = Limits.max_inputs,
        max_characters: int = Limits.max_characters,
        max_pixels: int = Limits.max_pixels,
        max_run_tokens: int = Limits.max_run_tokens,
    ) -> None:
        limits = Limits(max_inputs, max_characters, max_pixels, max_run_tokens)
        precision = checked_precision(precision)
        folder = open_folder(source)
        adapter_folder = None if adapter is None else open_folder(adapter)
        if adapter_folder and not allow_other_base:
            check_base(adapter_folder.settings(CONFIG), folder.repository)
        graph_file = onnx_file(folder)
        if graph_file and adapter_folder:
            raise UnsupportedParameter(
                f"the folder is served as its {graph_file}, and an encoder's adapter needs the "
                "base's config.json and safetensors, with no ONNX file beside them"
            )
        model = load_folder(
            folder, graph_file, adapter_folder, precision, labels=labels, cache=cache, pool=pool
        )
        super().__init__(model, limits)


def load_folder(
    folder: LocalFolder,
    graph_file: str | None,
    adapter: LocalFolder | None,
    precision: Precision | None,
    *,
    pool: ThreadPool | None = None,
    **options: Any,
) -> FolderModel:
    """Load a folder's ONNX file, or else build its graph. The `options` are `FolderModel`'s."""
    settings = _under_adapter(folder, adapter) if adapter else folder
    if not graph_file:
        checkpoint, task = folder_checkpoint(
            LayeredFolder(settings, folder), adapter, pool, precision
        )
        return FolderModel(checkpoint, settings, task, pool=pool, **options)
    folder.map(graph_file)  # This names a file that is empty or a Git LFS pointer.
    graph = import_onnx(folder.path / graph_file)
    shared = SharedImport(graph, find_target(), pool or default_pool(), precision)
    lora, beside = None, None
    if adapter:
        saved = Adapter.read(adapter.path)
        lora, beside = AdapterSource(lambda: saved, {}), adapter.settings(LABELS)
    checkpoint = shared.checkpoint(adapter=lora)
    return FolderModel(checkpoint, settings, None, beside=beside, pool=pool, **options)


def _under_adapter(base: LocalFolder, adapter: LocalFolder) -> Folder:
    """Return a base's side files, with those beside an adapter in their place."""
    beside = read_beside(adapter.path)
    places = dict.fromkeys(inherited(side_files(base), beside), base)
    places |= dict.fromkeys(beside.keys() - {LABELS}, adapter)
    return StoredFolder({name: partial(folder.map, name) for name, folder in places.items()})
