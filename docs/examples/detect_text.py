"""Finds the text in a picture with a served PP-OCR detector, and saves a picture that marks it."""

import argparse
import os

import numpy as np
from PIL import Image, ImageFilter, ImageOps

import packwell as pw

LONGEST_SIDE = 960  # a larger picture is shrunk, which bounds the time
THRESHOLD = 0.3


def as_input(picture: Image.Image) -> np.ndarray:
    """[1, 3, height, width] in -1..1, with BGR channels and sides that are multiples of 32."""
    scale = min(1, LONGEST_SIDE / max(picture.size))
    size = [max(1, round(side * scale / 32)) * 32 for side in picture.size]
    pixels = np.asarray(picture.resize(size), np.float32)[..., ::-1]
    return pixels.transpose(2, 0, 1)[None] / 127.5 - 1


def marked(picture: Image.Image, probabilities: np.ndarray) -> Image.Image:
    # The detector finds only the core of each line, so the marks are widened.
    mask = Image.fromarray(np.uint8(probabilities > THRESHOLD) * 110)
    mask = mask.filter(ImageFilter.MaxFilter(15)).resize(picture.size)
    return Image.composite(Image.new("RGB", picture.size, "red"), picture, mask)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture")
    parser.add_argument("result")
    parser.add_argument("--url", default=os.environ.get("PACKWELL_URL", "http://127.0.0.1:8080"))
    parser.add_argument("--model", default="detector")
    options = parser.parse_args()

    picture = ImageOps.exif_transpose(Image.open(options.picture)).convert("RGBA")
    picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert(
        "RGB"
    )
    (output,) = pw.Client(options.url).infer(options.model, as_input(picture)).values()
    marked(picture, output[0, 0]).save(options.result)
    print(f"{(output > THRESHOLD).mean():.1%} of the picture is text: see {options.result}")


if __name__ == "__main__":
    main()
