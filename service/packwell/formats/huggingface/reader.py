"""Builds the simplified graph of a Hugging Face folder, for the task that the folder shows."""

from packwell.errors import InvalidParameter, UnsupportedParameter
from packwell.formats.huggingface.families.base import Family, ImageFamily, TextFamily
from packwell.formats.huggingface.families.table import FAMILIES
from packwell.formats.huggingface.folder import Folder
from packwell.formats.huggingface.network import Network
from packwell.formats.huggingface.sentence_modules import (
    Pooling,
    apply_modules,
    read_modules,
    read_pooling,
)
from packwell.formats.huggingface.task import Task
from packwell.formats.huggingface.tensors import Tensors
from packwell.formats.huggingface.tokens import Tokens
from packwell.graph.ir import FLOAT32, Graph, Port, Value
from packwell.graph.load_meter import LoadMeter
from packwell.graph.passes import simplify
from packwell.graph.serialization import SerializedGraph
from packwell.wire.documents import brief

CONFIG = "config.json"


def import_folder(folder: Folder) -> tuple[SerializedGraph, Task]:
    """Return a folder's graph, whose every weight is the checkpoint's, and what it is for."""
    family = _read_family(folder)
    net = Network(Tensors(folder))
    if isinstance(family, TextFamily):
        output, task = _write_text_model(net, family, folder)
    else:
        output, task = _write_image_model(net, family)
    name = "embedding" if task.kind == "embedding" else "logits"
    graph = Graph(net.inputs, [Port(name, output, (-1, len(task.labels) or -1))], net.nodes)
    graph.prune()
    # A graph's size follows from tensors that the files really hold, so it needs no limits.
    simplify(graph, LoadMeter(limited=False))
    return SerializedGraph.from_graph(graph), task


def _read_family(folder: Folder) -> TextFamily | ImageFamily:
    if not folder.has(CONFIG):
        raise InvalidParameter(f"the model's folder has no {CONFIG}")
    settings = folder.settings(CONFIG)
    if settings.get("auto_map"):
        raise UnsupportedParameter(
            f"{CONFIG} names the model's own code in auto_map, which packwell never runs: "
            "export the model to ONNX, and put that file in its folder"
        )
    model_type = settings.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise UnsupportedParameter(
            f"{CONFIG} has the model_type {brief(model_type)}, and packwell builds only "
            f"{', '.join(FAMILIES)}: export the model to ONNX, and put that file in its folder"
        )
    return FAMILIES[model_type].read(settings, CONFIG)


def _is_saved_as(family: Family, suffix: str) -> bool:
    return any(name.endswith(suffix) for name in family.architectures or ())


def _write_text_model(net: Network, family: TextFamily, folder: Folder) -> tuple[Value, Task]:
    limits, modules = family.limits, read_modules(folder)
    tokens = Tokens(net, limits)
    hidden = family.encode(family.encoder_in(net), tokens)
    if not modules and _is_saved_as(family, "ForSequenceClassification"):
        task = Task("sequence_classification", limits, family.labels, family.problem_type)
        return family.sequence_head(net, tokens, hidden), task
    if not modules and _is_saved_as(family, "ForTokenClassification"):
        return family.token_head(net, hidden), Task("token_classification", limits, family.labels)
    if modules:
        pooling = read_pooling(folder, modules[0])
    else:
        pooling = Pooling(
            pooling_mode="lasttoken" if _is_saved_as(family, "ForCausalLM") else "mean"
        )
    embedding = apply_modules(net, folder, modules[1:], pooling.apply(net, tokens, hidden))
    return embedding, Task("embedding", limits, pools_prompt=pooling.include_prompt)


def _write_image_model(net: Network, family: ImageFamily) -> tuple[Value, Task]:
    pixels = net.input("pixel_values", FLOAT32, (-1, *family.pixel_shape))
    if _is_saved_as(family, "ForImageClassification"):
        task = Task("image_classification", None, family.labels, family.problem_type)
        return family.logits(net, pixels), task
    return family.embedding(net, pixels), Task("embedding", None)
