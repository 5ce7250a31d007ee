"""Writes a classifier's adapter for all-MiniLM-L6-v2 as PEFT would, without PyTorch."""

import numpy as np
from safetensors.numpy import save

from tests.tasks.folders import write

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_LAYERS, _WIDTH, _RANK = 6, 384, 8
_MODULES = ["query", "value"]


def minilm_adapter(folder, seed=0):
    """It has random factors on every query and value layer, and a head with two labels."""
    shapes = {"classifier.weight": (2, _WIDTH), "classifier.bias": (2,)}
    for layer in range(_LAYERS):
        for name in _MODULES:
            module = f"bert.encoder.layer.{layer}.attention.self.{name}"
            shapes[f"{module}.lora_A.weight"] = (_RANK, _WIDTH)
            shapes[f"{module}.lora_B.weight"] = (_WIDTH, _RANK)
    rng = np.random.default_rng(seed)
    weights = {
        f"base_model.model.{name}": 0.05 * rng.standard_normal(shape, np.float32)
        for name, shape in shapes.items()
    }
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS",
        "base_model_name_or_path": MINILM,
        "r": _RANK,
        "target_modules": _MODULES,
        "modules_to_save": ["classifier"],
    }
    return write(
        folder, {"adapter_config.json": config, "adapter_model.safetensors": save(weights)}
    )
