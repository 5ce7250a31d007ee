"""Writes a classifier's adapter for a MiniLM as PEFT would, without PyTorch."""

import numpy as np
from safetensors.numpy import save

from tests.tasks.folders import write

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MINILM_L12 = "sentence-transformers/all-MiniLM-L12-v2"
WIDTH = 384
LAYERS = {MINILM: 6, MINILM_L12: 12}
QUERY_AND_VALUE, EVERY_LINEAR = ("query", "value"), ("query", "key", "value", "dense")
_LINEARS = {
    "attention.self.query": (WIDTH, WIDTH),
    "attention.self.key": (WIDTH, WIDTH),
    "attention.self.value": (WIDTH, WIDTH),
    "attention.output.dense": (WIDTH, WIDTH),
    "intermediate.dense": (4 * WIDTH, WIDTH),
    "output.dense": (WIDTH, 4 * WIDTH),
}


def minilm_adapter(
    folder, seed=0, *, base=MINILM, rank=8, modules=QUERY_AND_VALUE, labels=2, use_dora=False
):
    """It has random factors on the layers whose names end in one of `modules`, and a head."""
    linears = {
        f"bert.encoder.layer.{layer}.{name}": shape
        for layer in range(LAYERS[base])
        for name, shape in _LINEARS.items()
    } | {"bert.pooler.dense": (WIDTH, WIDTH)}
    shapes, magnitudes = {"classifier.weight": (labels, WIDTH), "classifier.bias": (labels,)}, {}
    for module, (outputs, inputs) in linears.items():
        if module.endswith(tuple(modules)):
            shapes[f"{module}.lora_A.weight"] = (rank, inputs)
            shapes[f"{module}.lora_B.weight"] = (outputs, rank)
            magnitudes[f"{module}.lora_magnitude_vector"] = outputs
    rng = np.random.default_rng(seed)
    weights = {name: 0.05 * rng.standard_normal(size, np.float32) for name, size in shapes.items()}
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS",
        "base_model_name_or_path": base,
        "r": rank,
        "target_modules": list(modules),
        "modules_to_save": ["classifier"],
    }
    if use_dora:
        config["use_dora"] = True
        weights |= {name: 0.5 + rng.random(size, np.float32) for name, size in magnitudes.items()}
    saved = save({f"base_model.model.{name}": array for name, array in weights.items()})
    return write(folder, {"adapter_config.json": config, "adapter_model.safetensors": saved})
