"""Gives a folder's ONNX export the inputs and the outputs of a graph that packwell builds."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from pydantic import BaseModel, NonNegativeInt, PositiveInt

from packwell.errors import InvalidParameter, UnsupportedParameter
from packwell.formats.huggingface.folder import Folder
from packwell.formats.huggingface.items import PIXELS, Item, joined
from packwell.formats.huggingface.sentence_modules import Pooling, read_modules, read_pooling
from packwell.formats.huggingface.task import Kind, Task, TextLimits
from packwell.formats.peft.beside import ProblemType, head_settings
from packwell.models.architecture import Architecture
from packwell.tasks.scores import unit_vectors
from packwell.tasks.settings import parse_settings

RunModel = Callable[[Mapping[str, np.ndarray], Sequence[str]], dict[str, np.ndarray]]

_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
# The first of these that a graph has is its answer.
_TEXT_OUTPUTS = ("logits", "sentence_embedding", "last_hidden_state", "token_embeddings")
_PICTURE_OUTPUTS = ("logits", "pooler_output", "last_hidden_state")
_HEADS: dict[str, Kind] = {
    "ForSequenceClassification": "sequence_classification",
    "ForTokenClassification": "token_classification",
    "ForImageClassification": "image_classification",
}
_POSITIONS_AFTER_PADDING = ("roberta", "xlm-roberta", "camembert", "mpnet")
_POOLINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "cls": lambda x: x[0],
    "lasttoken": lambda x: x[-1],
    "max": lambda x: x.max(0),
    "mean": lambda x: x.mean(0),
    "mean_sqrt_len_tokens": lambda x: x.sum(0) / len(x) ** 0.5,
    "weightedmean": lambda x: np.average(x, 0, np.arange(1, len(x) + 1)),
}


class _Config(BaseModel):
    architectures: list[str] = []
    model_type: str = ""
    id2label: dict[int, str] = {}
    num_labels: PositiveInt = 2
    problem_type: ProblemType | None = None
    max_position_embeddings: PositiveInt = 1 << 15  # The tokenizer's limit is usually lower.
    pad_token_id: NonNegativeInt | None = None


class OnnxGraph:
    """Runs an export as `Task` describes: it pads the tokens, and pools or unpads the output."""

    def __init__(
        self, architecture: Architecture, folder: Folder, beside: Mapping[str, Any] | None = None
    ) -> None:
        """Check a graph against its folder. With an adapter, `beside` may name the labels."""
        self._ports = {spec.name: spec for spec in architecture.inputs}
        config = parse_settings(_Config, folder.settings("config.json"), "config.json")
        self._padding_id = config.pad_token_id or 0
        is_text = "input_ids" in self._ports
        known = _TEXT_INPUTS if is_text else ("pixel_values",)
        if not self._ports or self._ports.keys() - set(known):
            raise UnsupportedParameter(
                f"the ONNX graph takes {list(self._ports)}, and an encoder gives only "
                f"{', '.join(_TEXT_INPUTS)}, or pixel_values: run it on tensors"
            )
        outputs = {spec.name: spec for spec in architecture.outputs}
        wanted = _TEXT_OUTPUTS if is_text else _PICTURE_OUTPUTS
        if not (found := [name for name in wanted if name in outputs]):
            raise UnsupportedParameter(
                f"the ONNX graph gives {list(outputs)}, and an encoder reads one of "
                f"{', '.join(wanted)}: rename its output, or run it on tensors"
            )
        self._output = found[0]
        items, length, *_ = (*(self._ports[known[0]].shape or ()), -1, -1)
        self._length = length if is_text and length > 0 else None
        is_masked = not is_text or "attention_mask" in self._ports
        if items > 1 or (self._length and not is_masked):
            raise UnsupportedParameter(
                "the ONNX graph has fixed sizes: export it with dynamic axes"
            )
        self.takes_batches = items != 1 and is_masked
        self._pooling, self._normalizes = Pooling(), False
        if is_text and self._output in ("last_hidden_state", "token_embeddings"):
            self._read_modules(folder, config)
        text = self._text_limits(config) if is_text else None
        is_pooled_here = is_text and self._output != "sentence_embedding"
        self.task = Task("embedding", text, pooling=self._pooling.modes if is_pooled_here else ())
        if self._output == "logits":
            width = (outputs["logits"].shape or (-1,))[-1]
            if beside is not None:
                config = _with_adapters_head(config, width, beside)
            self.task = Task(
                _head(config, is_text), text, _labels(config, width), config.problem_type
            )

    def run(self, items: Sequence[Item], run_model: RunModel) -> list[np.ndarray]:
        """Return each item's rows of the one output."""
        result = (self._run_texts if self.task.text else self._run_pictures)(items, run_model)
        if result.ndim != 2 or len(self.task.labels) not in (0, result.shape[1]):
            raise InvalidParameter(
                f"the ONNX graph's {self._output} of shape {list(result.shape)} does not fit the "
                "architectures and the labels of config.json"
            )
        counts = [item.length if self.task.is_tagger else 1 for item in items]
        return np.split(result.astype(np.float32, copy=False), np.cumsum(counts)[:-1])

    def _read_modules(self, folder: Folder, config: _Config) -> None:
        if any(name.endswith("ForCausalLM") for name in config.architectures):
            self._pooling = Pooling(pooling_mode="lasttoken")
        if not (modules := read_modules(folder)):
            return
        self._pooling = read_pooling(folder, modules[0])
        later = {module.kind for module in modules[1:]}
        unsupported = sorted(later - {"Normalize", "Dropout"})
        if not self._pooling.include_prompt:
            unsupported.append("include_prompt: false")
        if unsupported:
            raise UnsupportedParameter(
                f"the folder's modules have {unsupported[0]}, which is not supported after an ONNX "
                "graph: serve its safetensors, or export a graph that gives sentence_embedding"
            )
        self._normalizes = "Normalize" in later

    def _text_limits(self, config: _Config) -> TextLimits:
        positions, padding_id = config.max_position_embeddings, None
        if config.model_type in _POSITIONS_AFTER_PADDING:
            padding_id = 1 if config.pad_token_id is None else config.pad_token_id
            positions -= padding_id + 1
        return TextLimits(self._length or positions, "token_type_ids" in self._ports, padding_id)

    def _evaluate(self, inputs: Mapping[str, np.ndarray], run_model: RunModel) -> np.ndarray:
        typed = {name: inputs[name].astype(spec.dtype) for name, spec in self._ports.items()}
        return run_model(typed, [self._output])[self._output]

    def _run_pictures(self, items: Sequence[Item], run_model: RunModel) -> np.ndarray:
        output = self._evaluate({PIXELS: joined(items, PIXELS)}, run_model)
        if self._output == "logits" or output.ndim < 3:
            return output
        # A transformer has a class token, and a convolutional network has a map for each channel.
        return output[:, 0] if output.ndim == 3 else np.asarray(output.mean((2, 3), np.float32))

    def _run_texts(self, items: Sequence[Item], run_model: RunModel) -> np.ndarray:
        lengths = np.array([item.length for item in items])
        mask = np.arange(self._length or lengths.max()) < lengths[:, None]
        padded = {"attention_mask": mask}
        has_position_rows = "position_rows" in items[0].inputs
        for name in self._ports.keys() - padded.keys():
            padded[name] = np.full(mask.shape, self._padding_id if name == "input_ids" else 0)
            own_name = "position_rows" if name == "position_ids" and has_position_rows else name
            padded[name][mask] = joined(items, own_name)
        output = self._evaluate(padded, run_model)
        if output.ndim != 3 or output.shape[:2] != mask.shape:
            return output
        if self._output == "logits":
            return output[mask] if self.task.is_tagger else output
        pooled = [
            np.concatenate([_POOLINGS[mode](tokens[:length]) for mode in self._pooling.modes])
            for tokens, length in zip(output.astype(np.float32, copy=False), lengths, strict=True)
        ]
        return unit_vectors(np.stack(pooled)) if self._normalizes else np.stack(pooled)


def _head(config: _Config, is_text: bool) -> Kind:
    """Say what the logits are of. Their shape alone cannot tell a tagger from a language model."""
    for suffix, kind in _HEADS.items():
        fits = is_text == (kind != "image_classification")
        if fits and any(name.endswith(suffix) for name in config.architectures):
            return kind
    raise UnsupportedParameter(
        f"the ONNX graph gives logits, so the architectures of config.json must name a class that "
        f"ends in one of {', '.join(_HEADS)}: they are {config.architectures}"
    )


def _with_adapters_head(config: _Config, width: int, beside: Mapping[str, Any]) -> _Config:
    """Return the settings under an adapter. The base's labels stay only if they are as many."""
    settings = dict(config)
    if width > 0 and width != (len(config.id2label) or config.num_labels):
        settings |= {"id2label": None, "problem_type": None}
    return parse_settings(_Config, settings | head_settings(beside), "the adapter's config.json")


def _labels(config: _Config, width: int) -> tuple[str, ...]:
    count = width if width > 0 else len(config.id2label) or min(config.num_labels, 1 << 16)
    if config.id2label and config.id2label.keys() != set(range(count)):
        raise InvalidParameter(f"config.json's id2label must name the ids 0 to {count - 1}")
    return tuple(config.id2label.get(index, f"LABEL_{index}") for index in range(count))
