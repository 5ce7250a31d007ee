"""Loads the model that a Hugging Face folder holds, alone or under an adapter."""

from packwell.cache import EntrySource
from packwell.formats.huggingface.adapted import import_adapted
from packwell.formats.huggingface.folder import Folder
from packwell.formats.huggingface.reader import import_folder
from packwell.formats.huggingface.task import Task
from packwell.formats.peft.adapter import AdapterSource
from packwell.models.model import Model
from packwell.models.shared_import import SharedImport
from packwell.operators import ThreadPool, default_pool, find_target


def load_folder(
    folder: Folder,
    adapter: Folder | None = None,
    cache: EntrySource | None = None,
    pool: ThreadPool | None = None,
) -> tuple[Model, Task]:
    """Return a folder's model and its task. An adapter's model shares its base's cache entries."""
    if adapter is None:
        graph, task = import_folder(folder)
        return Model(graph, cache=cache, pool=pool), task
    graph, task, low_rank = import_adapted(folder, adapter)
    source = AdapterSource(lambda: low_rank, {}) if low_rank else None
    checkpoint = SharedImport(graph, find_target(), pool or default_pool()).checkpoint({}, source)
    return Model(checkpoint, cache=cache, pool=pool), task
