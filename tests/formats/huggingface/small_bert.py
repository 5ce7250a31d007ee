"""Writes the folders of a one-layer BERT and of its adapters, without PyTorch."""

import numpy as np
from safetensors.numpy import save

from tests.tasks.folders import WORDS, write

WIDTH = 32
CONFIG = {
    "model_type": "bert",
    "vocab_size": 40,
    "hidden_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": WIDTH,
    "max_position_embeddings": 40,
    "type_vocab_size": 40,
}


def _random(shapes, seed):
    rng = np.random.default_rng(seed)
    return {name: 0.3 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def _linear(module, outputs=WIDTH):
    return {f"{module}.weight": (outputs, WIDTH), f"{module}.bias": (outputs,)}


def tensors(seed=0):
    layer = ["attention.self.query", "attention.self.key", "attention.self.value"]
    layer += ["attention.output.dense", "intermediate.dense", "output.dense"]
    shapes = {
        f"embeddings.{n}_embeddings.weight": (40, WIDTH) for n in ("word", "position", "token_type")
    }
    for module in ("embeddings", "encoder.layer.0.attention.output", "encoder.layer.0.output"):
        shapes |= {f"{module}.LayerNorm.{part}": (WIDTH,) for part in ("weight", "bias")}
    for name in layer:
        shapes |= _linear(f"encoder.layer.0.{name}")
    return _random(shapes, seed)


def bert_folder(folder, head="", labels=(), seed=0):
    """An embedding model, or with a `head` such as "SequenceClassification" a classifier."""
    config, shapes = CONFIG, _linear("pooler.dense")
    if head:
        config = CONFIG | {"architectures": [f"BertFor{head}"], "id2label": dict(enumerate(labels))}
        shapes |= _linear("classifier", len(labels))
    files = {
        "config.json": config,
        "vocab.txt": "\n".join(WORDS) + "\n",
        "model.safetensors": save(tensors(seed) | _random(shapes, 1)),
    }
    return write(folder, files)


def adapter_folder(folder, labels=3, seed=0, base="encoder"):
    """An adapter with DoRA for `bert_folder`: a classifier's, or with no labels an embedder's."""
    query = "bert.encoder.layer.0.attention.self.query"
    shapes = (_linear("classifier", labels) if labels else {}) | {
        f"{query}.lora_A.weight": (4, WIDTH),
        f"{query}.lora_B.weight": (WIDTH, 4),
        f"{query}.lora_magnitude_vector": (WIDTH,),
    }
    weights = {f"base_model.model.{name}": x for name, x in _random(shapes, seed).items()}
    config = {"peft_type": "LORA", "r": 4, "use_dora": True}
    config |= {"base_model_name_or_path": base, "task_type": "SEQ_CLS" if labels else None}
    return write(
        folder, {"adapter_config.json": config, "adapter_model.safetensors": save(weights)}
    )
