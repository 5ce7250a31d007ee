"""Reads a LoRA adapter as PEFT saves it, and refuses whatever would give another result."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
from blake3 import blake3

from packwell.errors import InvalidParameter, TooLarge, UnsupportedParameter
from packwell.wire.adapter_files import CONFIG, WEIGHTS, read_adapter, read_config
from packwell.wire.documents import brief

# These are read below, or only matter to training. Any other option must be off.
_KNOWN_OPTIONS = """alpha_pattern auto_mapping base_model_name_or_path corda_config eva_config
    exclude_modules fan_in_fan_out inference_mode init_lora_weights layers_pattern
    layers_to_transform loftq_config lora_alpha lora_dropout megatron_core modules_to_save peft_type
    peft_version qalora_group_size r rank_pattern revision runtime_config target_modules task_type
    use_rslora"""
_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")  # ways to initialize
_KEY = re.compile(
    r"base_model\.model\.(.{1,300}?)(?:\.base_layer)?\.(lora_[AB]\.weight|weight|bias)"
)
_FLOATS = {"F16": "<f2", "F32": "<f4", "F64": "<f8"}
_MOST_TENSORS, _MOST_PATTERNS, _MOST_REPETITIONS = 4096, 500, 3


class Lora(NamedTuple):
    """A module's output gains `scaling * x @ down.T @ up.T`."""

    down: np.ndarray
    up: np.ndarray
    scaling: float


@dataclass(frozen=True)
class Adapter:
    """Its tensors are f32, and go by their modules' dotted paths."""

    loras: Mapping[str, Lora]
    saved: Mapping[str, Mapping[str, np.ndarray]]  # whole modules: their "weight" and "bias"
    fan_in_fan_out: bool

    @classmethod
    def read(cls, folder: str | PathLike[str]) -> "Adapter":
        config, weights = read_adapter(Path(folder))
        return cls.parse(read_config(config), weights)

    @classmethod
    def parse(cls, options: Mapping[str, Any], weights: bytes) -> "Adapter":
        _check_options(options)
        modules: dict[str, dict[str, np.ndarray]] = {}
        for key, tensor in _tensors(weights).items():
            if not (match := _KEY.fullmatch(key)) or ".lora_" in match[1]:
                raise UnsupportedParameter(
                    f"{WEIGHTS} holds {key[:300]!r}: an adapter may hold lora_A and lora_B of "
                    "linear layers, and the weights and biases of modules_to_save"
                )
            modules.setdefault(match[1], {})[match[2]] = tensor
        loras = {
            name: _lora(name, *(parts.pop(f"lora_{x}.weight", None) for x in "AB"), options=options)
            for name, parts in modules.items()
            if parts.keys() - {"weight", "bias"}
        }
        saved = {name: parts for name, parts in modules.items() if parts}
        return cls(loras, saved, bool(options.get("fan_in_fan_out")))

    @property
    def shape(self) -> str:
        """A digest that is equal for adapters that differ only in their numbers."""
        loras = [(name, lora.down.shape, lora.up.shape) for name, lora in self.loras.items()]
        saved = [
            (name, part, x.shape) for name, own in self.saved.items() for part, x in own.items()
        ]
        return blake3(repr((loras, saved, self.fan_in_fan_out)).encode()).hexdigest()


class AdapterSource(NamedTuple):
    """An adapter that is read only if it must be. `read` is called often, so it keeps its result.

    `digests` are those of an earlier checkpoint on the same base, or empty. They give its keys.
    """

    read: Callable[[], Adapter]
    digests: Mapping[str, str]


def _check_options(options: Mapping[str, Any]) -> None:
    if options["peft_type"] != "LORA":
        raise UnsupportedParameter(f"peft_type is {brief(options['peft_type'])}: it must be 'LORA'")
    known = _KNOWN_OPTIONS.split()
    refused = [
        name for name, value in options.items() if name not in known and value and value != "none"
    ]
    refused += ["init_lora_weights"] * (options.get("init_lora_weights") not in _KEEP_THE_BASE)
    if refused:
        listed = ", ".join(f"{name[:60]} to {brief(options[name])}" for name in refused[:8])
        raise UnsupportedParameter(
            f"{CONFIG} sets {listed}, which packwell does not support: "
            "merge the adapter into its base, and export that"
        )


def _tensors(weights: bytes) -> dict[str, np.ndarray]:
    try:
        found = safetensors.deserialize(weights)  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        is_pointer = weights.startswith(b"version https://git-lfs")
        cause = "a Git LFS pointer: run `git lfs pull`" if is_pointer else f"damaged: {error}"
        raise InvalidParameter(f"{WEIGHTS} is {cause}") from error
    if len(found) > _MOST_TENSORS:
        raise TooLarge(f"{WEIGHTS} holds {len(found)} tensors, and the limit is {_MOST_TENSORS}")
    tensors = {}
    for key, tensor in sorted(found, key=lambda each: each[0]):
        values: np.ndarray
        if tensor["dtype"] == "BF16":
            values = (np.frombuffer(tensor["data"], "<u2").astype(np.uint32) << 16).view(np.float32)
        elif tensor["dtype"] in _FLOATS:
            values = np.frombuffer(tensor["data"], _FLOATS[tensor["dtype"]])
        else:
            raise UnsupportedParameter(f"{key[:300]!r} is {tensor['dtype']}: it must hold floats")
        tensors[key] = np.asarray(values, np.float32).reshape(tensor["shape"])
    return tensors


def _lora(name: str, *factors: np.ndarray | None, options: Mapping[str, Any]) -> Lora:
    down, up = factors
    if down is None or up is None:
        raise InvalidParameter(f"module {name!r} has only one of lora_A and lora_B")
    if down.ndim != 2 or up.ndim != 2:
        raise UnsupportedParameter(f"module {name!r} has a LoRA, and is no linear layer")
    rank = _setting(name, options, "r", "rank_pattern")
    if not 0 < rank == len(down) == up.shape[1]:
        raise InvalidParameter(
            f"module {name!r} has factors of shapes {list(down.shape)} and {list(up.shape)}, "
            f"and {CONFIG} gives it the rank {rank:g}"
        )
    alpha = _setting(name, options, "lora_alpha", "alpha_pattern")
    return Lora(down, up, alpha / (math.sqrt(rank) if options.get("use_rslora") else rank))


def _setting(module: str, options: Mapping[str, Any], name: str, by_pattern: str) -> float:
    """That of the first pattern which matches the end of the module's path, as in PEFT."""
    patterns = options.get(by_pattern) or {}
    if not isinstance(patterns, dict) or len(patterns) > _MOST_PATTERNS:
        raise InvalidParameter(
            f"{by_pattern} must be an object of at most {_MOST_PATTERNS} patterns"
        )
    matches = (value for key, value in patterns.items() if _matches(key, module))
    value = next(matches, options.get(name, 8))
    if type(value) not in (int, float) or not abs(value) < 2**31:
        raise InvalidParameter(
            f"{name} of module {module!r} is {brief(value)}: it must be a number"
        )
    return float(value)


def _matches(pattern: str, module: str) -> bool:
    # Nested or many repetitions can keep a regular expression busy for ever.
    if re.search(r"\)[*+{]", pattern) or len(re.findall("[*+{]", pattern)) > _MOST_REPETITIONS:
        raise UnsupportedParameter(
            f"the pattern {brief(pattern)} repeats a group, or over {_MOST_REPETITIONS} things"
        )
    try:
        return bool(re.match(rf"(.*\.)?({pattern})$", module))
    except re.error as error:
        raise InvalidParameter(f"the pattern {brief(pattern)} is not valid: {error}") from error
