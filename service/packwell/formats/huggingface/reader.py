"""Builds the simplified graph of a Hugging Face folder, for the task that the folder shows."""

from dataclasses import replace

from packwell.errors import InvalidParameter, UnsupportedParameter
from packwell.formats.huggingface.adapter_weights import AdapterWeights
from packwell.formats.huggingface.families.base import Family, ImageFamily, TextFamily
from packwell.formats.huggingface.families.table import FAMILIES
from packwell.formats.huggingface.folder import Folder
from packwell.formats.huggingface.network import Network
from packwell.formats.huggingface.records import ImportRecords
from packwell.formats.huggingface.sentence_modules import (
    Pooling,
    apply_modules,
    read_modules,
    read_pooling,
)
from packwell.formats.huggingface.task import Kind, Task
from packwell.formats.huggingface.tensors import Tensors
from packwell.formats.huggingface.tokens import Tokens
from packwell.graph.ir import FLOAT32, Graph, Port, Value
from packwell.graph.load_meter import LoadMeter
from packwell.graph.passes import simplify
from packwell.wire.documents import brief

CONFIG = "config.json"


def read_family(folder: Folder) -> TextFamily | ImageFamily:
    """Read a folder's `config.json` as the settings of its family."""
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


def saved_kind(folder: Folder, family: Family) -> Kind:
    """Return the task that a folder was saved for. One without a known head embeds."""
    if isinstance(family, ImageFamily):
        has_head = _is_saved_as(family, "ForImageClassification")
        return "image_classification" if has_head else "embedding"
    if read_modules(folder):  # sentence-transformers leaves any head out.
        return "embedding"
    if _is_saved_as(family, "ForSequenceClassification"):
        return "sequence_classification"
    return "token_classification" if _is_saved_as(family, "ForTokenClassification") else "embedding"


def read_task(folder: Folder, family: Family, kind: Kind) -> Task:
    """Describe a family's graph for one kind of task. No tensor is read."""
    text = None
    if isinstance(family, TextFamily):
        text = replace(family.limits, vocab_size=family.vocab_size)
    if kind != "embedding":
        return Task(kind, text, family.labels, family.problem_type)
    if not text:
        return Task(kind, None)
    pooling = _pooling(folder, family)
    return Task(kind, text, pooling=pooling.modes, pools_prompt=pooling.include_prompt)


def simplified_graph(
    folder: Folder,
    family: TextFamily | ImageFamily,
    kind: Kind,
    adapter: AdapterWeights | None = None,
    is_template: bool = False,
) -> tuple[Graph, ImportRecords]:
    """Write a family's graph for one kind of task, and run the passes on it."""
    net = Network(Tensors(folder), adapter, prefix=family.prefix, is_template=is_template)
    if isinstance(family, TextFamily):
        output = _write_text_model(net, family, kind, folder)
    else:
        pixels = net.input("pixel_values", FLOAT32, (-1, *family.pixel_shape))
        output = (family.embedding if kind == "embedding" else family.logits)(net, pixels)
    if adapter:
        adapter.check_own_tensors_used()
    port = Port("embedding", output, (-1, -1))
    if kind != "embedding":
        port = Port("logits", output, (-1, len(family.labels)))
    graph = Graph(net.inputs, [port], net.nodes)
    graph.prune()
    # A graph's size follows from tensors that the files really hold, so it needs no limits.
    simplify(graph, LoadMeter(limited=False))
    return graph, net.records


def _is_saved_as(family: Family, suffix: str) -> bool:
    return any(name.endswith(suffix) for name in family.architectures or ())


def _pooling(folder: Folder, family: Family) -> Pooling:
    if modules := read_modules(folder):
        return read_pooling(folder, modules[0])
    return Pooling(pooling_mode="lasttoken" if _is_saved_as(family, "ForCausalLM") else "mean")


def _write_text_model(net: Network, family: TextFamily, kind: Kind, folder: Folder) -> Value:
    tokens = Tokens(net, family.limits)
    hidden = family.encode(family.encoder_in(net), tokens)
    if kind == "sequence_classification":
        return family.sequence_head(net, tokens, hidden)
    if kind == "token_classification":
        return family.token_head(net, hidden)
    pooled = _pooling(folder, family).apply(net, tokens, hidden)
    return apply_modules(net, folder, read_modules(folder)[1:], pooled)
