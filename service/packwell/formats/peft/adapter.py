"""Reads a LoRA adapter as PEFT saves it, and refuses whatever would give another result."""

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
from blake3 import blake3

from packwell.errors import InvalidParameter, TooLarge, UnsupportedParameter
from packwell.formats.peft.files import CONFIG, WEIGHTS, module_names, read_adapter, read_config
from packwell.formats.peft.patterns import CPU_SECONDS, first_matches
from packwell.formats.safetensors_types import FLOAT_TYPES
from packwell.graph.module_paths import enclosing_paths, has_part
from packwell.wire.documents import brief

# These are read below, or only matter to training, or show in the tensors that are saved. Any other
# option must be off.
_KNOWN_OPTIONS = """alpha_pattern auto_mapping base_model_name_or_path corda_config
    ensure_weight_tying eva_config exclude_modules fan_in_fan_out inference_mode init_lora_weights
    layers_pattern layers_to_transform loftq_config lora_alpha lora_dropout megatron_core
    merge_weights modules_to_save peft_type peft_version qalora_group_size r rank_pattern revision
    runtime_config target_modules task_type use_rslora"""
# The initializations that leave the base's weights as they are.
_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
_TASKS_OF_CLASSES = {
    "ForSequenceClassification": "SEQ_CLS",
    "ForTokenClassification": "TOKEN_CLS",
    "Model": "FEATURE_EXTRACTION",
}
_KEY = re.compile(
    r"base_model\.model\.(.{1,300}?)(?:\.base_layer)?\."
    r"(lora_[AB]\.weight|lora_embedding_[AB]|lora_magnitude_vector|weight|bias)"
)
# With all biases, PEFT also saves those inside its wrapper of a saved module: a second copy of the
# trained one, and the original that it never calls.
_WRAPPERS_BIAS = re.compile(r"\.(modules_to_save|original_module)\.(.{0,300}\.)?bias$")
_PLAIN_PARTS = ("lora_A.weight", "lora_B.weight", "weight", "bias")
_MOST_TENSORS, _MOST_AXES, _MOST_PATTERNS = 4096, 16, 500
_MOST_HEADER_BYTES = 512 * _MOST_TENSORS
_DEFAULT_RANK_AND_ALPHA = 8


class Lora(NamedTuple):
    """A module's output gains `scaling * x @ down.T @ up.T`. An embedding's `x` is one-hot."""

    down: np.ndarray
    up: np.ndarray
    scaling: float
    magnitude: np.ndarray | None = None
    """For DoRA, the norm that each output's changed weights are scaled to."""
    is_embedding: bool = False


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter, with its tensors in f32 and under the dotted paths of their modules."""

    loras: Mapping[str, Lora]
    saved: Mapping[str, Mapping[str, np.ndarray]]  # whole modules: their "weight" and "bias"
    saved_within: Mapping[str, str]
    """For each part of a larger module in `modules_to_save`, the path of that module."""
    task: str
    """PEFT's SEQ_CLS, TOKEN_CLS or FEATURE_EXTRACTION, or empty for any other."""
    ignored: Sequence[str]
    """Parts of the paths of modules that the base need not have whole."""

    @classmethod
    def read(
        cls, folder: str | PathLike[str], ignored: Collection[str] = (), *, is_plain: bool = True
    ) -> "Adapter":
        """Read the folder that PEFT saved."""
        config, weights = read_adapter(Path(folder))
        return cls.parse(read_config(config), weights, ignored, is_plain=is_plain)

    @classmethod
    def parse(
        cls,
        options: Mapping[str, Any],
        weights: bytes,
        ignored: Collection[str] = (),
        *,
        is_plain: bool = True,
    ) -> "Adapter":
        """Read an adapter from its parsed configuration and the bytes of its weights.

        If it `is_plain`, as an imported graph needs, DoRA, trained biases and LoRA on embeddings
        are refused.
        """
        _check_options(options, () if is_plain else ("bias", "use_dora"))
        factors: dict[str, dict[str, np.ndarray]] = {}
        saved: dict[str, dict[str, np.ndarray]] = {}
        for key, tensor in _tensors(weights).items():
            if options.get("bias") == "all" and _WRAPPERS_BIAS.search(key):
                continue
            match = _KEY.fullmatch(key)
            if not match or ".lora_" in match[1] or (is_plain and match[2] not in _PLAIN_PARTS):
                raise UnsupportedParameter(
                    f"{WEIGHTS} holds {key[:300]!r}: an adapter may hold lora_A and lora_B of "
                    "linear layers, and the weights and biases of modules_to_save"
                )
            module, part = match.groups()
            parts = (factors if part.startswith("lora_") else saved).setdefault(module, {})
            if part in parts:
                raise InvalidParameter(f"{WEIGHTS} holds the {part} of {module!r} twice")
            parts[part] = tensor
        ranks = _settings(list(factors), options, "r", "rank_pattern")
        alphas = _settings(list(factors), options, "lora_alpha", "alpha_pattern")
        loras = {
            name: _lora(name, parts, ranks[name], alphas[name], options)
            for name, parts in factors.items()
        }
        return cls(
            loras, saved, _saved_within(saved, options), _task(options), module_names(ignored)
        )

    @property
    def modules(self) -> list[str]:
        """The paths of all the modules that it changes."""
        return list(dict.fromkeys([*self.loras, *self.saved]))

    def ignores(self, module: str) -> bool:
        """Return whether the base need not have this module whole."""
        return any(has_part(module, name) for name in self.ignored)

    @property
    def shape(self) -> str:
        """A digest that is equal for adapters that differ only in their numbers."""
        loras = [(name, lora.down.shape, lora.up.shape) for name, lora in self.loras.items()]
        saved = [
            (name, part, x.shape) for name, own in self.saved.items() for part, x in own.items()
        ]
        return blake3(
            ascii((loras, saved, self.saved_within, self.task, self.ignored)).encode()
        ).hexdigest()


class AdapterSource(NamedTuple):
    """An adapter that is read only if it must be. `read` is called often, so it keeps its result.

    `digests` give its cache keys without a read. They are those that an earlier checkpoint on the
    same base computed, or empty.
    """

    read: Callable[[], Adapter]
    digests: Mapping[str, str]


def _check_options(options: Mapping[str, Any], allowed: Sequence[str]) -> None:
    """Refuse every option that is set and might change the result."""
    if options["peft_type"] != "LORA":
        raise UnsupportedParameter(f"peft_type is {brief(options['peft_type'])}: it must be 'LORA'")
    known = [*_KNOWN_OPTIONS.split(), *allowed]
    refused = [
        name for name, value in options.items() if name not in known and value and value != "none"
    ]
    initialization = options.get("init_lora_weights")
    if isinstance(initialization, str):
        initialization = initialization.lower()
    if initialization not in _KEEP_THE_BASE:
        refused.append("init_lora_weights")
    if refused:
        listed = ", ".join(
            f"{ascii(name[:60])[1:-1]} to {brief(options[name])}" for name in refused[:8]
        )
        raise UnsupportedParameter(
            f"{CONFIG} sets {listed}, which packwell does not support: "
            "merge the adapter into its base, and export that"
        )


def _saved_within(modules: Collection[str], options: Mapping[str, Any]) -> dict[str, str]:
    """Map each saved module to the larger one that it was saved with, if there is one.

    PEFT saves the outermost module whose path ends in one of `modules_to_save`.
    """
    listed = options.get("modules_to_save")
    names = listed[:_MOST_PATTERNS] if isinstance(listed, list) else []
    endings = tuple(name for name in names if isinstance(name, str) and name)
    return {
        module: outer
        for module in modules
        for outer in enclosing_paths(module)
        if outer.endswith(endings)
    }


def _task(options: Mapping[str, Any]) -> str:
    """Return the adapter's task. Without a `task_type`, the class in `auto_mapping` tells it."""
    mapping = options.get("auto_mapping")
    model_class = str(mapping.get("base_model_class")) if isinstance(mapping, dict) else ""
    for suffix, task in _TASKS_OF_CLASSES.items():
        if options.get("task_type") == task or model_class.endswith(suffix):
            return task
    return ""


def _tensors(weights: bytes) -> dict[str, np.ndarray]:
    """Read a safetensors file of floats, in f32 and in the order of the names."""
    header = int.from_bytes(weights[:8], "little")
    if _MOST_HEADER_BYTES < header < len(weights):
        raise TooLarge(
            f"{WEIGHTS} lists its tensors in {header} bytes, and the limit is {_MOST_HEADER_BYTES}"
        )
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
        if tensor["dtype"] not in FLOAT_TYPES:
            raise UnsupportedParameter(f"{key[:300]!r} is {tensor['dtype']}: it must hold floats")
        values = np.frombuffer(tensor["data"], FLOAT_TYPES[tensor["dtype"]])
        if not values.size or len(tensor["shape"]) > _MOST_AXES:
            raise InvalidParameter(f"{key[:300]!r} has the shape {brief(tensor['shape'])}")
        with np.errstate(over="ignore"):
            tensors[key] = np.asarray(values, np.float32).reshape(tensor["shape"])
    return tensors


def _lora(
    name: str,
    parts: Mapping[str, np.ndarray],
    rank: float,
    alpha: float,
    options: Mapping[str, Any],
) -> Lora:
    """Check a module's factors against the options, and return them with their scaling."""
    is_embedding = "lora_embedding_A" in parts
    down, up = (
        parts.get(f"lora_embedding_{n}" if is_embedding else f"lora_{n}.weight") for n in "AB"
    )
    if down is None or up is None:
        raise InvalidParameter(f"module {name!r} has only one of lora_A and lora_B")
    if down.ndim != 2 or up.ndim != 2:
        raise UnsupportedParameter(f"module {name!r} has a LoRA, and is no linear layer")
    if not 0 < rank == len(down) == up.shape[1]:
        raise InvalidParameter(
            f"module {name!r} has factors of shapes {list(down.shape)} and {list(up.shape)}, "
            f"and {CONFIG} gives it the rank {rank:g}"
        )
    magnitude = parts.get("lora_magnitude_vector")
    wanted = (len(up),) if options.get("use_dora") else None
    if (None if magnitude is None else magnitude.shape) != wanted:
        raise InvalidParameter(
            f"module {name!r} must have a lora_magnitude_vector with a number for each output "
            f"if {CONFIG} sets use_dora, and otherwise none"
        )
    scaling = alpha / (math.sqrt(rank) if options.get("use_rslora") else rank)
    return Lora(down, up, scaling, magnitude, is_embedding)


def _settings(
    modules: Sequence[str], options: Mapping[str, Any], name: str, by_pattern: str
) -> dict[str, float]:
    """Return each module's rank or alpha: that of its first matching pattern, or the common one."""
    patterns = options.get(by_pattern) or {}
    if not isinstance(patterns, dict) or len(patterns) > _MOST_PATTERNS:
        raise InvalidParameter(
            f"{by_pattern} must be an object of at most {_MOST_PATTERNS} patterns"
        )
    try:
        places = first_matches(list(patterns), modules)
    except re.error as error:
        message = f"the pattern {brief(error.pattern)} of {by_pattern} is not valid: {error.msg}"
        raise InvalidParameter(message) from error
    except TimeoutError:
        raise TooLarge(
            f"matching {by_pattern} takes over {CPU_SECONDS} s, or too much memory: "
            "write its patterns so that they need not backtrack"
        ) from None
    values, common = list(patterns.values()), options.get(name, _DEFAULT_RANK_AND_ALPHA)
    settings = {}
    for module, place in zip(modules, places, strict=True):
        value = common if place is None else values[place]
        if type(value) not in (int, float) or not abs(value) < 2**31:
            raise InvalidParameter(
                f"{name} of module {module!r} is {brief(value)}: it must be a number"
            )
        settings[module] = float(value)
    return settings
