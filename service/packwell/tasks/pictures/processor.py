"""Resizes, crops and normalizes a picture, as preprocessor_config.json says."""

import re
import reprlib
from typing import Annotated, Any, Literal

import numpy as np
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat

from packwell.errors import InvalidParameter, UnsupportedParameter
from packwell.formats.huggingface.folder import Folder
from packwell.tasks.settings import parse_settings

FILE = "preprocessor_config.json"

# The defaults of each class of transformers, where they differ from those of `_Config`.
_CLASSES: dict[str, dict[str, Any]] = {
    "ViT": {"size": 224, "resample": 2},
    "Bit": {
        "size": 224,
        "do_center_crop": True,
        "crop_size": 224,
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
    },
    "ConvNext": {"size": 384, "crop_pct": 0.875},
}
_CLASS_OF_FAMILY = {"vit": "ViT", "dinov2": "Bit", "resnet": "ConvNext", "convnext": "ConvNext"}
_SUFFIX = re.compile("(ImageProcessor(Fast|Pil)?|FeatureExtractor)$")
_CLASS_KEYS = ("image_processor_type", "feature_extractor_type")
# These say how a library holds or returns pictures. Ours are RGB from the start.
_WITHOUT_EFFECT = {
    *_CLASS_KEYS,
    *("processor_class", "_processor_class", "_valid_processor_keys", "do_convert_rgb"),
    *("device", "disable_grouping", "return_tensors", "input_data_format", "image_seq_length"),
}
_WARPED_FROM = 384  # From this size on, ConvNeXt's processor scales to a square and cuts nothing.

_Side = Annotated[int, Field(ge=1, le=2048)]
_Size = _Side | tuple[_Side, _Side] | dict[str, _Side | None]
_Positive = Annotated[FiniteFloat, Field(gt=0)]


class _Config(BaseModel):
    model_config = ConfigDict(extra="forbid")

    do_resize: bool = True
    size: _Size
    default_to_square: bool | None = None
    resample: Literal[0, 1, 2, 3, 4, 5] = 3
    crop_pct: float | None = Field(None, ge=0.25, le=1)
    do_center_crop: bool = False
    crop_size: _Size | None = None
    do_rescale: bool = True
    rescale_factor: FiniteFloat = 1 / 255
    do_normalize: bool = True
    image_mean: FiniteFloat | tuple[FiniteFloat, FiniteFloat, FiniteFloat] = 0.5
    image_std: _Positive | tuple[_Positive, _Positive, _Positive] = 0.5
    do_pad: Literal[False] = False
    data_format: Literal["channels_first"] = "channels_first"


class ImageProcessor:
    """Makes one model's `pixel_values`. Threads may share it."""

    def __init__(self, folder: Folder) -> None:
        if not folder.has(FILE):
            raise InvalidParameter(
                f"the model's folder has no {FILE}: write it there with "
                "AutoImageProcessor.from_pretrained(...).save_pretrained(folder)"
            )
        settings = folder.settings(FILE)
        name = _class_name(settings, folder.settings("config.json"))
        given = {k: v for k, v in settings.items() if k not in _WITHOUT_EFFECT and v is not None}
        self._config = config = parse_settings(_Config, _CLASSES[name] | given, FILE)
        square = name == "ViT" if config.default_to_square is None else config.default_to_square
        self._size = _as_size(config.size, "size", square) if config.do_resize else None
        self._crops: list[tuple[int, int]] = []
        if name == "ConvNext" and self._size is not None:
            if not isinstance(side := self._size, int):
                raise InvalidParameter(f"{FILE}: this processor's size needs a shortest_edge")
            assert config.crop_pct
            self._size = int(side / config.crop_pct) if side < _WARPED_FROM else (side, side)
            self._crops.append((side, side))
        if config.do_center_crop:
            if isinstance(crop := _as_size(config.crop_size, "crop_size", square=True), int):
                raise InvalidParameter(f"{FILE}: crop_size needs a height and a width")
            self._crops.append(crop)
        self.key = repr((config, self._size, self._crops))
        """Equal for two processors that give every picture the same values."""

    def pixel_values(self, image: Image.Image) -> np.ndarray:
        """Return an RGB picture as f32 [3, height, width]."""
        config = self._config
        if self._size is not None:
            image = image.resize(_scaled(image, self._size), Image.Resampling(config.resample))
        for width, height in self._crops:
            left, top = (image.width - width) // 2, (image.height - height) // 2
            image = image.crop((left, top, left + width, top + height))  # It pads with black.
        values = np.asarray(image, np.float32)
        if config.do_rescale:
            values *= np.float32(config.rescale_factor)
        if config.do_normalize:
            values -= np.asarray(config.image_mean, np.float32)
            values /= np.asarray(config.image_std, np.float32)
        return values.transpose(2, 0, 1)


def _class_name(settings: dict[str, Any], model_config: dict[str, Any]) -> str:
    named = next(filter(None, map(settings.get, _CLASS_KEYS)), None)
    family = str(model_config.get("model_type"))
    name = _SUFFIX.sub("", str(named)) if named else _CLASS_OF_FAMILY.get(family)
    if name is None or name not in _CLASSES:
        known = ", ".join(f"{each}ImageProcessor" for each in _CLASSES)
        raise UnsupportedParameter(
            f"{FILE} has the image_processor_type {reprlib.repr(named)}, and those that are "
            f"supported are {known}"
        )
    return name


def _as_size(size: _Size | None, name: str, square: bool) -> int | tuple[int, int]:
    """Return the length of the shorter side, or else the width and the height."""
    if isinstance(size, int):
        return (size, size) if square else size
    if isinstance(size, tuple):
        return size[1], size[0]
    sides = {side: length for side, length in (size or {}).items() if length}
    if sides.keys() == {"shortest_edge"}:
        return sides["shortest_edge"]
    if sides.keys() == {"height", "width"}:
        return sides["width"], sides["height"]
    raise UnsupportedParameter(
        f"{FILE} sets {name} to {reprlib.repr(size)}, and it must have a shortest_edge alone, or "
        "a height and a width"
    )


def _scaled(image: Image.Image, size: int | tuple[int, int]) -> tuple[int, int]:
    if not isinstance(size, int):
        return size
    shorter = min(image.size)
    return size * image.width // shorter, size * image.height // shorter
