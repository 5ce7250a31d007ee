"""Builds a folder's graph under an adapter, which may bring a task and labels of its own."""

from packwell.errors import InvalidParameter
from packwell.formats.huggingface.adapter_weights import AdapterWeights
from packwell.formats.huggingface.families.base import ImageFamily
from packwell.formats.huggingface.folder import Folder
from packwell.formats.huggingface.reader import CONFIG, read_family, saved_kind, simplified_graph
from packwell.formats.huggingface.task import Kind, Task
from packwell.formats.peft.adapter import Adapter
from packwell.graph.serialization import SerializedGraph

_KINDS: dict[str, Kind] = {
    "SEQ_CLS": "sequence_classification",
    "TOKEN_CLS": "token_classification",
}
_HEAD_SETTINGS = ("id2label", "problem_type")


def import_adapted(base: Folder, folder: Folder) -> tuple[SerializedGraph, Task, Adapter | None]:
    """Return the graph of a base with the adapter in `folder`, and what it is for.

    The graph holds all of the adapter but the low-rank terms of its linear layers. Those are the
    third result, which `SharedImport.checkpoint` takes.
    """
    family = read_family(base)
    saved = Adapter.read(folder.path, is_plain=False)
    adapter = AdapterWeights(saved, family.prefix, family.renames)
    kind = base_kind = saved_kind(base, family)
    if isinstance(family, ImageFamily):
        kind = "image_classification" if adapter.label_count else kind
    else:
        kind = _KINDS.get(adapter.task, kind)
    count = adapter.label_count
    head: dict[str, object] = {}
    if count and (kind, count) != (base_kind, len(family.labels)):
        head = {"id2label": None, "num_labels": count, "problem_type": None}
    # PEFT saves no labels, but a Trainer or a user may have put a config.json beside the adapter.
    beside = folder.settings(CONFIG)
    head |= {name: beside[name] for name in _HEAD_SETTINGS if beside.get(name)}
    family = family.read(base.settings(CONFIG) | head, f"the adapter's {CONFIG}")
    if count and kind != "embedding" and len(family.labels) != count:
        raise InvalidParameter(
            f"the {CONFIG} beside the adapter names {len(family.labels)} labels, "
            f"and its head has {count}"
        )
    graph, task = simplified_graph(base, family, kind, adapter)
    origins, low_rank = adapter.low_rank_terms(graph)
    return SerializedGraph.from_graph(graph, (), origins), task, low_rank
