"""Writes a BERT whose layers and table of words are just large enough to be narrowed."""

import numpy as np
from safetensors.numpy import save

from tests.formats.huggingface import small_bert
from tests.tasks.folders import WORDS, write

WIDTH, VOCABULARY, LAYERS = 128, 160, 2
NARROWED = 6 * LAYERS + 1


def _random(shapes, seed):
    rng = np.random.default_rng(seed)
    drawn = {name: 0.1 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return {name: x + name.endswith("LayerNorm.weight") for name, x in drawn.items()}


def _head(labels):
    return {"classifier.weight": (labels, WIDTH), "classifier.bias": (labels,)}


def wide_folder(folder, head="", labels=(), own=(), seed=0):
    """Takes the arguments of `bert_folder`."""
    shapes = {
        name: tuple(WIDTH if size == small_bert.WIDTH else size for size in x.shape)
        for name, x in small_bert.tensors(layers=LAYERS).items()
    }
    shapes["embeddings.word_embeddings.weight"] = VOCABULARY, WIDTH
    shapes |= {"pooler.dense.weight": (WIDTH, WIDTH), "pooler.dense.bias": (WIDTH,)}
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "vocab_size": VOCABULARY}
    config = small_bert.CONFIG | sizes | {"num_hidden_layers": LAYERS}
    if head:
        config |= {"architectures": [f"BertFor{head}"], "id2label": dict(enumerate(labels))}
        shapes |= _head(len(labels))
    changed = {name: shape for name, shape in shapes.items() if name.startswith(tuple(own))}
    weights = _random(shapes, seed) | _random(changed, list(folder.name.encode()))
    files = {"config.json": config, "vocab.txt": "\n".join(WORDS) + "\n"}
    return write(folder, files | {"model.safetensors": save(weights)})


def wide_adapter(folder, seed=0):
    """A classifier of three labels on the base named "encoder"."""
    query = f"bert.{small_bert.linears(0)[0]}"
    shapes = _head(3) | {f"{query}.lora_A.weight": (4, WIDTH), f"{query}.lora_B.weight": (WIDTH, 4)}
    weights = {f"base_model.model.{name}": x for name, x in _random(shapes, seed).items()}
    config = {"peft_type": "LORA", "r": 4, "task_type": "SEQ_CLS"}
    config["base_model_name_or_path"] = "encoder"
    files = {"adapter_config.json": config, "adapter_model.safetensors": save(weights)}
    return write(folder, files)
