"""Opens a picture in any of its forms, and checks its size before it is decoded."""

import base64
import io
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from os import PathLike
from pathlib import Path

from PIL import Image, ImageOps, UnidentifiedImageError

from packwell.errors import Error, InvalidParameter, NotFound, TooLarge, UnsupportedParameter

_FORMATS = ("PNG", "JPEG", "WEBP")
# A thin picture grows by this factor when its short side is scaled to the model's size.
_MOST_ASPECT_RATIO = 200


class Picture:
    """Holds a picture whose header has been checked. `place` names it in messages."""

    def __init__(self, item: object, place: str, max_pixels: int) -> None:
        self._place, self._max_pixels = place, max_pixels
        self._source = _source(item, place)
        with self._opened():
            pass

    def decode(self) -> Image.Image:
        """Return the picture upright and in RGB. As in the pipelines, alpha is dropped."""
        with self._opened() as image:
            upright = ImageOps.exif_transpose(image)
            if "transparency" in upright.info and upright.mode == "P":
                upright = upright.convert("RGBA")  # Pillow warns on the direct way.
            return upright if upright.mode == "RGB" else upright.convert("RGB")

    @contextmanager
    def _opened(self) -> Iterator[Image.Image]:
        source = io.BytesIO(self._source) if isinstance(self._source, bytes) else self._source
        try:
            with (
                nullcontext(source)
                if isinstance(source, Image.Image)
                else Image.open(source, formats=_FORMATS)
            ) as image:
                self._check(image)
                yield image
        except Error:
            raise
        except UnidentifiedImageError as error:
            raise InvalidParameter(
                f"{self._place} is not a PNG, JPEG or WebP picture, or it is damaged or cut short"
            ) from error
        except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
            raise TooLarge(f"{self._place} has too many pixels: scale it down") from error
        except Exception as error:  # Pillow's decoders raise errors of many types.
            raise InvalidParameter(
                f"{self._place} cannot be decoded, and may be damaged: {error}"
            ) from error

    def _check(self, image: Image.Image) -> None:
        size = f"{self._place} is {image.width} x {image.height} pixels"
        if image.width * image.height > self._max_pixels:
            raise TooLarge(
                f"{size}, past the limit of {self._max_pixels}: scale it down, or raise max_pixels"
            )
        if not 0 < max(image.size) <= _MOST_ASPECT_RATIO * min(image.size):
            raise InvalidParameter(
                f"{size}, and a side must be 1 to {_MOST_ASPECT_RATIO} times the other: crop it"
            )
        if image.mode.startswith(("I", "F")):  # Making these RGB would clip them to white.
            raise UnsupportedParameter(f"{self._place} has the mode {image.mode}: make it 8-bit")


def _source(item: object, place: str) -> Image.Image | Path | bytes:
    if isinstance(item, Mapping) and item.keys() == {"image"}:
        # This is the form of a request, which must not be able to name a file.
        return _from_data_url(item["image"], place)
    if isinstance(item, Image.Image):
        return item
    if isinstance(item, bytes | bytearray | memoryview):
        return bytes(item)
    if isinstance(item, str) and item.startswith(("data:", "http://", "https://")):
        return _from_data_url(item, place)
    if isinstance(item, str | PathLike):
        return _existing_file(Path(item), place)
    raise InvalidParameter(
        f"{place} is {reprlib.repr(item)}, and this model takes a picture: a path, bytes, a PIL "
        "image or a base64 data URL"
    )


def _existing_file(path: Path, place: str) -> Path:
    try:
        if path.is_file():
            return path
    except OSError:  # A text may be too long for a file's name.
        pass
    raise NotFound(
        f"{place}: this model takes pictures, and there is no file {reprlib.repr(str(path)[-200:])}"
    )


def _from_data_url(url: object, place: str) -> bytes:
    header, _, content = url.partition(",") if isinstance(url, str) else ("", "", "")
    if not (header.startswith("data:") and header.endswith(";base64")):
        raise InvalidParameter(
            f"{place} is {reprlib.repr(url)}, and must be a data URL such as "
            "data:image/png;base64,... No other URL is fetched"
        )
    try:
        return base64.b64decode("".join(content.split()), validate=True)
    except ValueError as error:
        raise InvalidParameter(f"{place} is not base64: {error}") from error
