"""Makes adapters with PEFT, and compares packwell's answers with PEFT's own."""

import copy
import random
import warnings
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import peft
import torch
from transformers.pytorch_utils import Conv1D

import packwell as pw
from packwell.formats.onnx.reader import import_onnx
from tests.models.against_peft.families import FAMILIES, answer, exported, inputs_of, model_of
from tests.support.published import relative_error

REFUSALS = (pw.InvalidParameter, pw.UnsupportedParameter)


@dataclass(frozen=True)
class Trained:
    """An adapter's folder, and what PEFT answers after it has loaded that folder."""

    family: str
    folder: Path
    expected: np.ndarray
    trained_base: bool
    rounding_error: float
    """How far PEFT's own answer moves when the base's linear layers are rounded to 8 bits."""

    def error(self, exporter, step="plain", fixed_shapes=False, **options):
        """Return packwell's distance from PEFT, where over 1 is wrong. It raises if it refuses."""
        file = exported(self.family, exporter, step, self.trained_base, fixed_shapes)
        model = pw.Model(_blueprint(file), adapter=self.folder, **options)
        (actual,) = model.run(_feeds(self.family, model)).values()
        assert actual.shape == self.expected.shape
        (declared,) = (spec.shape for spec in model.outputs)
        assert all(size in (-1, own) for size, own in zip(declared, actual.shape, strict=True))
        # Two roundings are independent, and a few logits are a small sample of their errors.
        limit = 0.02 + 4 * self.rounding_error if step == "quantized" else 1e-4
        return relative_error(actual, self.expected) / limit


@cache
def _blueprint(file):
    return import_onnx(file)


def _feeds(family, model):
    return {spec.name: inputs_of(family)[spec.name].numpy() for spec in model.inputs}


def train(family, folder, *, labels=3, trained_base=True, seed=0, **options):
    """Save an adapter with these options of LoraConfig, and with noise in place of training."""
    options = {"task_type": FAMILIES[family].task} | options
    with warnings.catch_warnings(action="ignore"):
        adapted = peft.get_peft_model(
            model_of(family, labels, trained_base), peft.LoraConfig(**options)
        )
        torch.manual_seed(seed)
        with torch.no_grad():
            for weights in (each for each in adapted.parameters() if each.requires_grad):
                weights += 0.1 * torch.randn_like(weights)
        adapted.save_pretrained(folder)
        loaded = peft.PeftModel.from_pretrained(model_of(family, labels, trained_base), folder)
    model, inputs = loaded.base_model.model, inputs_of(family)
    expected, errors = answer(model, inputs), []
    for _ in range(3):
        errors.append(relative_error(answer(_with_rounding_noise(model), inputs), expected))
    return Trained(family, folder, expected, trained_base, max(errors))


def _with_rounding_noise(model):
    """Return a copy whose linear layers have the noise of 7-bit weights and of 8-bit inputs."""

    def noisy(x, steps):
        return x + (torch.rand_like(x) - 0.5) * (x.max() - x.min()) / steps

    model = copy.deepcopy(model)
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear | Conv1D) and "lora_" not in name:
            module.weight.data = noisy(module.weight.data, 127)
            module.register_forward_pre_hook(lambda _, inputs: noisy(inputs[0], 255))
    return model


def random_options(family, rng: random.Random):
    """Draw the arguments of `train`."""
    modules = dict(model_of(family).named_modules())
    linear = [name for name, each in modules.items() if isinstance(each, torch.nn.Linear | Conv1D)]
    with_weights = [name for name, each in modules.items() if name and [*each.parameters(False)]]
    task = FAMILIES[family].task
    heads = [name for name in linear if task and ("classifier" in name or "score" in name)]

    def some(paths, most):
        chosen = rng.sample(paths, rng.randint(1, min(most, len(paths))))
        return [rng.choice([path, path.rpartition(".")[2]]) for path in chosen]

    targets = some([name for name in linear if name not in heads], 4)
    options = {
        "r": rng.choice([1, 2, 5, 8, 16]),
        "lora_alpha": rng.choice([1, 4, 8]),
        "use_rslora": rng.random() < 0.3,
        "target_modules": "all-linear" if rng.random() < 0.15 else targets,
        "init_lora_weights": rng.choice([True, True, False, "gaussian", "mica", "nora"]),
        "ensure_weight_tying": rng.random() < 0.1,
        "trained_base": rng.random() < 0.7,
        "seed": rng.randrange(1000),
    }
    if rng.random() < 0.5:
        options["modules_to_save"] = some(with_weights, 2)
    if rng.random() < 0.3:
        options["rank_pattern"] = {name: rng.randint(1, 12) for name in some(linear, 2)}
        options["alpha_pattern"] = {rng.choice([r"[01]\..*", "q.*|v.*", *targets]): 3}
    if heads and rng.random() < 0.3:
        options["labels"] = rng.choice([1, 2, 7, 40])
    if rng.random() < 0.1:
        options |= rng.choice([{"use_dora": True}, {"bias": "all"}, {"lora_bias": True}])
    return options
