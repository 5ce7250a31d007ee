"""Writes the folders of a small BERT and of its adapters, without PyTorch."""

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


def linears(layer):
    names = ["attention.self.query", "attention.self.key", "attention.self.value"]
    names += ["attention.output.dense", "intermediate.dense", "output.dense"]
    return [f"encoder.layer.{layer}.{name}" for name in names]


def tensors(seed=0, layers=1):
    shapes = {
        f"embeddings.{n}_embeddings.weight": (40, WIDTH) for n in ("word", "position", "token_type")
    }
    shapes |= {f"embeddings.LayerNorm.{part}": (WIDTH,) for part in ("weight", "bias")}
    for layer in range(layers):
        for module in (f"encoder.layer.{layer}.{name}" for name in ("attention.output", "output")):
            shapes |= {f"{module}.LayerNorm.{part}": (WIDTH,) for part in ("weight", "bias")}
        for name in linears(layer):
            shapes |= _linear(name)
    return _random(shapes, seed)


def bert_folder(folder, head="", labels=(), seed=0, layers=1, own=()):
    """An embedding model, or with a `head` such as "SequenceClassification" a classifier.

    Tensors whose names start with one of `own` are drawn anew for each folder's name.
    """
    config, shapes = CONFIG | {"num_hidden_layers": layers}, _linear("pooler.dense")
    if head:
        config |= {"architectures": [f"BertFor{head}"], "id2label": dict(enumerate(labels))}
        shapes |= _linear("classifier", len(labels))
    weights = tensors(seed, layers) | _random(shapes, 1)
    changed = {name: x.shape for name, x in weights.items() if name.startswith(tuple(own))}
    files = {
        "config.json": config,
        "vocab.txt": "\n".join(WORDS) + "\n",
        "model.safetensors": save(weights | _random(changed, list(folder.name.encode()))),
    }
    return write(folder, files)


def lora_folder(folder, modules, rank=4, labels=3, seed=0, saved=(), **options):
    """An adapter on these linear modules, which also trains the vectors that are `saved`."""
    shapes = (_linear("classifier", labels) if labels else {}) | dict.fromkeys(saved, (WIDTH,))
    for module in modules:
        if module.endswith("embeddings"):
            shapes[f"{module}.lora_embedding_A"] = rank, 40
            shapes[f"{module}.lora_embedding_B"] = WIDTH, rank
        else:
            shapes[f"{module}.lora_A.weight"] = rank, WIDTH
            shapes[f"{module}.lora_B.weight"] = WIDTH, rank
        if options.get("use_dora"):
            shapes[f"{module}.lora_magnitude_vector"] = (WIDTH,)
    weights = {f"base_model.model.{name}": x for name, x in _random(shapes, seed).items()}
    config = {"peft_type": "LORA", "r": rank, "base_model_name_or_path": "encoder"}
    config |= {"task_type": "SEQ_CLS" if labels else None} | options
    return write(
        folder, {"adapter_config.json": config, "adapter_model.safetensors": save(weights)}
    )


def adapter_folder(folder, labels=3, seed=0, base="encoder"):
    """An adapter with DoRA for `bert_folder`: a classifier's, or with no labels an embedder's."""
    query = f"bert.{linears(0)[0]}"
    return lora_folder(
        folder, [query], 4, labels, seed, use_dora=True, base_model_name_or_path=base
    )
