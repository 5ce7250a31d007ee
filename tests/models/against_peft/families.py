"""Small PyTorch models with random weights, and their exports as users make them."""

import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import onnxruntime
import torch
import transformers as tf
from onnxruntime.quantization import quantize_dynamic

from tests.support import zoo

EXPORTERS = ("legacy", "dynamo")
STEPS = ("plain", "basic", "extended", "quantized")
_LEVELS = {
    "basic": onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "extended": onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
}
_FOLDER = zoo.CACHE / f"small-exports-1-torch-{torch.__version__}-transformers-{tf.__version__}"

_WIDTHS = {"hidden_size": 32, "intermediate_size": 48}
_ENCODER = _WIDTHS | {"num_hidden_layers": 2, "num_attention_heads": 2}
_TEXT = _ENCODER | {"vocab_size": 90, "max_position_embeddings": 40}
_PICTURE = _ENCODER | {"image_size": 16, "patch_size": 4}
_SPECIAL_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_RELATIVE = {"relative_attention": True, "position_buckets": 8, "pos_att_type": ["p2c", "c2p"]}


def text(batch, length):
    ids = torch.randint(3, 90, (batch, length), generator=torch.Generator().manual_seed(length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def picture(batch, _):
    generator = torch.Generator().manual_seed(batch)
    return {"pixel_values": torch.randn(batch, 3, 16, 16, generator=generator)}


def rows(batch, length):
    return {"x": torch.randn(batch, length, 32, generator=torch.Generator().manual_seed(length))}


@dataclass(frozen=True)
class Family:
    """`build` makes the model from its number of labels, and `task` is PEFT's name for its head."""

    build: Callable
    task: str | None = None
    inputs: Callable = text
    usual_targets: list = field(default_factory=list)


def transformer(kind, loader, task, usual_targets, inputs=text, **settings):
    def build(labels):
        config = tf.AutoConfig.for_model(kind, num_labels=labels, **settings)
        return getattr(tf, loader).from_config(config, attn_implementation="eager")

    return Family(build, task, inputs, usual_targets.split())


def classifier(kind, usual_targets, **settings):
    return transformer(
        kind, "AutoModelForSequenceClassification", "SEQ_CLS", usual_targets, **settings
    )


def tagger(kind, usual_targets, **settings):
    return transformer(
        kind, "AutoModelForTokenClassification", "TOKEN_CLS", usual_targets, **settings
    )


TRANSFORMERS = {
    "bert": classifier("bert", "query value", **_TEXT),
    "bert-tagger": tagger("bert", "query value", **_TEXT),
    "roberta": classifier("roberta", "query value", **_TEXT),
    "electra": classifier("electra", "query value", embedding_size=24, **_TEXT),
    "albert": classifier("albert", "query value", embedding_size=24, **_TEXT),
    "distilbert": classifier(
        "distilbert", "q_lin v_lin", vocab_size=90, dim=32, hidden_dim=48, n_layers=2, n_heads=2
    ),
    "mpnet": transformer("mpnet", "AutoModel", "FEATURE_EXTRACTION", "q v", **_TEXT),
    "deberta-v2": classifier(
        "deberta-v2",
        "query_proj value_proj",
        share_att_key=True,
        pooler_hidden_size=32,
        **_RELATIVE | _TEXT,
    ),
    "modernbert": classifier(
        "modernbert", "Wqkv", cls_token_id=1, sep_token_id=2, **_SPECIAL_TOKENS | _TEXT
    ),
    "gpt2": classifier(
        "gpt2", "c_attn", vocab_size=90, n_embd=32, n_layer=2, n_head=2, **_SPECIAL_TOKENS
    ),
    "qwen3": classifier(
        "qwen3", "q_proj v_proj", num_key_value_heads=1, head_dim=16, **_SPECIAL_TOKENS | _TEXT
    ),
    "vit": transformer(
        "vit", "AutoModelForImageClassification", None, "q_proj v_proj", picture, **_PICTURE
    ),
    "dinov2": transformer("dinov2", "AutoModel", None, "q_proj v_proj", picture, **_PICTURE),
}


class Handwritten(torch.nn.Module):
    """A model whose `compute` takes the model and its input."""

    def __init__(self, compute, **members):
        super().__init__()
        self.compute = compute
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.compute(self, x)


def handwritten(compute, **members):
    """`members` are functions, so that each model gets modules of its own."""

    def build(_):
        return Handwritten(compute, **{name: make() for name, make in members.items()})

    return Family(build, inputs=rows)


def linear(bias=True):
    return torch.nn.Linear(32, 32, bias)


def table():
    return torch.nn.Parameter(torch.randn(20, 32))


class ScaledLinear(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) * 0.25


HANDWRITTEN = {
    "called-twice": handwritten(lambda m, x: 0.5 * m.fc(m.fc(x).relu()), fc=linear),
    "called-on-a-table": handwritten(
        lambda m, x: m.key(x) @ m.key(m.table).T, key=linear, table=table
    ),
    "numbered-names": handwritten(
        lambda m, x: m.fc_1(m.fc(m.fc_1(m.fc(x).tanh()).tanh()).tanh()), fc=linear, fc_1=linear
    ),
    "heads-in-a-dict": handwritten(
        lambda m, x: m.left["head"](m.fc(x).tanh()) * m.right["head"](x),
        fc=linear,
        left=lambda: torch.nn.ModuleDict({"head": linear()}),
        right=lambda: torch.nn.ModuleDict({"head": linear()}),
    ),
    "multihead-attention": handwritten(
        lambda m, x: m.attention(y := m.fc(x), y, y, need_weights=False)[0],
        fc=linear,
        attention=lambda: torch.nn.MultiheadAttention(32, 2, batch_first=True),
    ),
    "read-by-its-parent": handwritten(
        lambda m, x: torch.nn.functional.linear(m.fc(m.first(x)).tanh(), m.fc.weight),
        first=linear,
        fc=linear,
    ),
    "passed-to-another": handwritten(
        lambda m, x: m.block((m.fc(x).tanh(), m.fc)),
        fc=lambda: linear(bias=False),
        block=lambda: Handwritten(lambda m, pair: m.own(pair[1](pair[0])), own=linear()),
    ),
    "a-shared-block": Family(
        lambda _: Handwritten(
            lambda m, x: m.second(m.first(x).tanh()),
            **dict.fromkeys(["first", "second"], Handwritten(lambda m, x: m.fc(x), fc=linear())),
        ),
        inputs=rows,
    ),
    "a-cosine-head": handwritten(
        lambda m, x: m.head(m.fc(x)) / m.head.weight.norm(dim=1), fc=linear, head=linear
    ),
    "a-table-of-labels": handwritten(lambda m, x: m.fc(x) @ m.labels.T, fc=linear, labels=table),
    "a-subclass": handwritten(
        lambda m, x: m.scaled(m.fc(x).tanh()), fc=linear, scaled=lambda: ScaledLinear(32, 32)
    ),
    "an-offset": handwritten(
        lambda m, x: m.head(m.norm(m.fc(x)).mean(1)) * 3 + m.offset,
        fc=linear,
        norm=lambda: torch.nn.LayerNorm(32),
        head=lambda: linear(bias=False),
        offset=lambda: torch.nn.Parameter(torch.randn(32)),
    ),
}
FAMILIES = TRANSFORMERS | HANDWRITTEN


def model_of(name, labels=3, trained=True):
    """Build a family's model. Its tensors are the same whatever `labels` is, but for the head's.

    Unless it is `trained`, its biases are zeros and its gains ones, which exporters merge or drop.
    """
    torch.manual_seed(0)
    model = FAMILIES[name].build(labels).eval()
    with torch.no_grad():
        for number, tensor in enumerate(model.parameters()):
            noise = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(number))
            if tensor.dim() > 1:
                tensor.copy_(0.15 * noise)
            elif trained:
                tensor.copy_((tensor == 1) + 0.2 * noise)
    return model


class FirstOutput(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        result = self.model(**dict(zip(self.names, inputs, strict=True)))
        return result if isinstance(result, torch.Tensor) else result[0]


def inputs_of(name):
    return FAMILIES[name].inputs(2, 9)


def answer(model, inputs):
    with torch.no_grad():
        return FirstOutput(model, list(inputs)).eval()(*inputs.values()).numpy()


@cache
def exported(name, exporter, step="plain", trained=True, fixed_shapes=False):
    """Return the path of an export, after a `step` of ONNX Runtime's tools. It is made once."""
    path = _FOLDER / f"{name}.{exporter}.{step}.{trained:d}{fixed_shapes:d}.onnx"
    if path.exists():
        return path
    _FOLDER.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{os.getpid()}.{path.name}")
    with warnings.catch_warnings(action="ignore"):
        if step == "plain":
            model = model_of(name, trained=trained)
            _export(model, inputs_of(name), exporter, fixed_shapes, partial)
        else:
            _convert(exported(name, exporter, "plain", trained, fixed_shapes), step, partial)
    return partial.rename(path)


def _export(model, inputs, exporter, fixed_shapes, path):
    free = {name: [0] if name == "pixel_values" else [0, 1] for name in inputs}
    options = {"dynamo": False, "opset_version": 17}
    if exporter == "dynamo":
        options = {"external_data": False, "verbose": False}
    if exporter == "dynamo" and not fixed_shapes:
        shapes = tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in free.values())
        options["dynamic_shapes"] = (shapes,)
    elif not fixed_shapes:
        options["dynamic_axes"] = free
    torch.onnx.export(
        FirstOutput(model, list(inputs)).eval(),
        tuple(inputs.values()),
        path,
        input_names=list(inputs),
        output_names=["answer"],
        **options,
    )


def _convert(plain, step, path):
    if step == "quantized":
        # Without VNNI, ONNX Runtime's own kernels would saturate on weights of the whole range.
        quantize_dynamic(plain, path, reduce_range=True, op_types_to_quantize=["MatMul"])
        return
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = _LEVELS[step], 4
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(plain, options)
