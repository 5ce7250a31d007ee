"""Makes the checkpoint of a Hugging Face folder, alone or under an adapter."""

from packwell.formats.huggingface.folder import Folder
from packwell.formats.huggingface.importer import import_adapted
from packwell.formats.huggingface.reader import import_folder
from packwell.formats.huggingface.task import Task
from packwell.formats.peft.adapter import AdapterSource
from packwell.models.checkpoint import Checkpoint
from packwell.models.shared_import import SharedImport
from packwell.operators import ThreadPool, default_pool, find_target


def folder_checkpoint(
    folder: Folder, adapter: Folder | None = None, pool: ThreadPool | None = None
) -> tuple[Checkpoint, Task]:
    """Return a folder's checkpoint and its task. An adapter's keeps its base's cache keys."""
    if adapter is None:
        (graph, task), low_rank = import_folder(folder), None
    else:
        graph, task, low_rank = import_adapted(folder, adapter)
    source = AdapterSource(lambda: low_rank, {}) if low_rank else None
    shared = SharedImport(graph, find_target(), pool or default_pool())
    return shared.checkpoint(adapter=source), task
