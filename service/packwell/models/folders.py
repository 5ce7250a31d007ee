"""Makes the checkpoint of a Hugging Face folder, alone or under an adapter."""

from dataclasses import replace

from packwell.formats.huggingface.folder import Folder, LocalFolder
from packwell.formats.huggingface.importer import FolderImporter
from packwell.formats.huggingface.records import ADAPTERS_OWN
from packwell.formats.huggingface.task import Task
from packwell.formats.peft.adapter import Adapter
from packwell.formats.peft.beside import LABELS
from packwell.models.checkpoint import Checkpoint
from packwell.models.precision import Precision
from packwell.models.shared_import import SharedImport
from packwell.models.terms import TermSources
from packwell.operators import ThreadPool, default_pool, find_target


def folder_checkpoint(
    folder: Folder,
    adapter: LocalFolder | None = None,
    pool: ThreadPool | None = None,
    precision: Precision | None = None,
) -> tuple[Checkpoint, Task]:
    """Return a folder's checkpoint and its task. An adapter's keeps its base's cache keys."""
    if adapter:
        saved = Adapter.read(adapter.path, is_plain=False)
        importer = FolderImporter(folder, saved, adapter.settings(LABELS))
    else:
        importer = FolderImporter(folder)
    graph = importer.graph()
    checkpoint = SharedImport(graph, find_target(), pool or default_pool(), precision).checkpoint()
    terms, records = importer.terms(graph), graph.origins["tensors"]
    own = frozenset(each["value"] for each in records if each["name"].startswith(ADAPTERS_OWN))
    sources = TermSources.of(terms) if terms else None
    return replace(checkpoint, own_layers=own, terms=sources), importer.task
