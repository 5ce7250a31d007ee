"""Exports pretrained transformers as users do: `python -m tests.support.export FOLDER NAME...`.

A name is SOURCE.EXPORTER.ATTENTION, and then what ONNX Runtime's tools do to that file. It gives
NAME.onnx, and inputs at two shapes in NAME.a.npz and NAME.b.npz.
"""

import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import transformers as tf

Inputs = dict[str, np.ndarray]
BATCH, SEQUENCE = {0: "batch"}, {0: "batch", 1: "sequence"}


# Sample inputs. `size` 0 is traced; 1 and 2 are saved.


def text(*names: str) -> Callable[[int], Inputs]:
    def make(size: int) -> Inputs:
        batch, length = [(2, 16), (1, 11), (3, 37)][size]
        ids = np.random.default_rng(size).integers(1000, 20000, (batch, length))
        mask = np.ones_like(ids)
        mask[1:, length * 2 // 3 :] = 0  # Every row but the first is padded.
        types = np.zeros_like(ids)
        types[:, length // 2 :] = 1
        every = {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}
        return {name: every[name] for name in names}

    return make


def floats(name: str, *shapes: tuple[int, ...]) -> Callable[[int], Inputs]:
    return lambda size: {
        name: np.random.default_rng(size).standard_normal(shapes[size], np.float32)
    }


PAST = [f"{layer}.{kind}" for layer in range(6) for kind in ("key", "value")]


def text_with_past(size: int) -> Inputs:
    batch, length, past = [(2, 3, 5), (1, 7, 0), (2, 1, 9)][size]
    rng = np.random.default_rng(size)
    inputs = {
        "input_ids": rng.integers(1000, 20000, (batch, length)),
        "attention_mask": np.ones((batch, past + length), np.int64),
        "position_ids": np.tile(np.arange(past, past + length), (batch, 1)),
    }
    shape = (batch, 12, past, 64)
    return inputs | {f"past.{name}": rng.standard_normal(shape, np.float32) for name in PAST}


# What is exported of each model.


def field(*names: str) -> Callable:
    def forward(model, **inputs):
        result = model(**inputs)
        return tuple(result[name] for name in names)

    return forward


def embedding(model, **inputs):
    """Mean pooling and L2 normalization, as in sentence-transformers."""
    hidden = model(**inputs).last_hidden_state
    mask = inputs["attention_mask"].unsqueeze(-1).to(hidden.dtype)
    mean = (hidden * mask).sum(1) / mask.sum(1).clamp(min=1e-9)
    return (torch.nn.functional.normalize(mean, dim=1),)


def encoder(model, **inputs):
    return (model.encoder(**inputs).last_hidden_state,)


def decoder_step(model, **inputs):
    cache = tf.DynamicCache(config=model.config)
    for index, layer in enumerate(cache.layers):
        keys, values = (inputs.pop(f"past.{index}.{kind}") for kind in ("key", "value"))
        layer.lazy_initialization(keys, values)
        layer.keys, layer.values = keys, values
    logits = model(**inputs, past_key_values=cache, use_cache=True).logits
    return logits, *(t for layer in cache.layers for t in (layer.keys, layer.values))


@dataclass(frozen=True)
class Source:
    repository: str | None
    loader: str
    inputs: Callable[[int], Inputs]
    axes: dict[str, dict[int, str]]
    forward: Callable
    outputs: tuple[str, ...]


def text_source(repository, loader, forward, output, *, types=True) -> Source:
    names = ["input_ids", "attention_mask"] + ["token_type_ids"] * types
    axes = dict.fromkeys(names, SEQUENCE)
    return Source(repository, loader, text(*names), axes, forward, (output,))


CLASSIFIER, LOGITS, HIDDEN = "AutoModelForSequenceClassification", "logits", "last_hidden_state"
SENTENCE = "sentence_embedding"  # "embedding" clashes with a name that the dynamo exporter gives.
PICTURE = {"pixel_values": {0: "batch", 2: "height", 3: "width"}}
SOURCES = {
    "minilm": text_source(
        "sentence-transformers/all-MiniLM-L12-v2", "AutoModel", embedding, SENTENCE
    ),
    "sst2": text_source(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        CLASSIFIER,
        field(LOGITS),
        LOGITS,
        types=False,
    ),
    "reranker": text_source(
        "cross-encoder/ms-marco-MiniLM-L6-v2", CLASSIFIER, field(LOGITS), LOGITS
    ),
    "dinov2": Source(
        "facebook/dinov2-small",
        "AutoModel",
        floats("pixel_values", (2, 3, 224, 224), (1, 3, 224, 224), (2, 3, 112, 168)),
        PICTURE,
        field(HIDDEN),
        (HIDDEN,),
    ),
    "detr-untrained": Source(
        None,
        "AutoModelForObjectDetection",
        floats("pixel_values", (2, 3, 224, 256), (1, 3, 256, 320), (2, 3, 200, 168)),
        PICTURE,
        field(LOGITS, "pred_boxes"),
        (LOGITS, "pred_boxes"),
    ),
    "whisper-encoder": Source(
        "openai/whisper-tiny",
        "WhisperModel",
        floats("input_features", (2, 80, 3000), (1, 80, 3000), (3, 80, 3000)),
        {"input_features": BATCH},
        encoder,
        (HIDDEN,),
    ),
    "distilgpt2": Source(
        "distilbert/distilgpt2",
        "AutoModelForCausalLM",
        text_with_past,
        {
            "input_ids": SEQUENCE,
            "attention_mask": {0: "batch", 1: "total"},
            "position_ids": SEQUENCE,
        }
        | {f"past.{name}": {0: "batch", 2: "past"} for name in PAST},
        decoder_step,
        (LOGITS, *(f"present.{name}" for name in PAST)),
    ),
}


class Wrapper(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, source: Source):
        super().__init__()
        self.model, self.source = model, source

    def forward(self, *inputs):
        return self.source.forward(self.model, **dict(zip(self.source.axes, inputs, strict=True)))


def load(source: Source, attention: str) -> torch.nn.Module:
    torch.manual_seed(0)
    loader = getattr(tf, source.loader)
    if source.repository is None:
        config = tf.DetrConfig(backbone_config=tf.ResNetConfig(out_features=["stage4"]))
        return loader.from_config(config, attn_implementation=attention)
    return loader.from_pretrained(
        source.repository, attn_implementation=attention, dtype=torch.float32
    )


def export(model: torch.nn.Module, source: Source, exporter: str, path: Path) -> None:
    if exporter == "dynamo":
        free = torch.export.Dim.DYNAMIC
        shapes = tuple(dict.fromkeys(axes, free) for axes in source.axes.values())
        options = {"dynamic_shapes": (shapes,), "external_data": False, "verbose": False}
    else:
        options = {"dynamo": False, "dynamic_axes": source.axes, "opset_version": 17}
    with torch.no_grad():
        torch.onnx.export(
            Wrapper(model, source).eval(),
            tuple(torch.from_numpy(array) for array in source.inputs(0).values()),
            path,
            input_names=list(source.axes),
            output_names=list(source.outputs),
            **options,
        )


def convert(plain: Path, step: str, path: Path) -> None:
    if step == "optimized":
        from onnxruntime.transformers.optimizer import optimize_model

        optimize_model(str(plain), model_type="bert", opt_level=1).save_model_to_file(str(path))
    elif step == "quantized":
        from onnxruntime.quantization import QuantType, quantize_dynamic

        quantize_dynamic(
            plain, path, weight_type=QuantType.QInt8, extra_options={"DefaultTensorType": 1}
        )
    elif step == "calibrated":
        from onnxruntime.quantization import QuantType, quantize_static

        samples = (dict(np.load(plain.with_suffix(f".{label}.npz"))) for label in "ab")
        quantize_static(
            plain,
            path,
            SimpleNamespace(get_next=lambda: next(samples, None)),
            op_types_to_quantize=["MatMul"],
            per_channel=True,
            reduce_range=True,
            activation_type=QuantType.QUInt8,
            extra_options={
                "MatMulConstBOnly": True,
                "OpTypesToExcludeOutputQuantization": ["MatMul"],
            },
        )
    else:
        raise ValueError(f"unknown step {step!r}")


def build(name: str, folder: Path) -> Path:
    path = folder / f"{name}.onnx"
    if path.exists():
        return path
    key, exporter, attention, *steps = name.split(".")
    source, partial = SOURCES[key], folder / f".{name}.onnx"
    if steps:
        convert(build(name.rpartition(".")[0], folder), steps[-1], partial)
    else:
        export(load(source, attention), source, exporter, partial)
    for size, label in [(1, "a"), (2, "b")]:
        np.savez(folder / f"{name}.{label}.npz", **source.inputs(size))
    return Path(shutil.move(partial, path))


if __name__ == "__main__":
    target, *wanted = sys.argv[1:]
    Path(target).mkdir(parents=True, exist_ok=True)
    for each in wanted:
        build(each, Path(target))
