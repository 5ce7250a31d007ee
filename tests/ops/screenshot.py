"""Takes the README's picture: `python -m tests.ops.screenshot docs/images/console.png`."""

import io
import sys
import tempfile
import time

import numpy as np
from PIL import Image

from tests.ops.browser import chromium, console
from tests.support import zoo
from tests.support.server import Server

VARIANTS = 20


def main(path):
    variants = [zoo.resnet_variant(50, seed).SerializeToString() for seed in range(VARIANTS)]
    others = {name: zoo.MODELS[name].path() for name in ("text-detector", "piper-decoder")}
    with chromium() as browser, tempfile.TemporaryDirectory() as store, Server(store) as server:
        client = server.client
        names = [f"resnet50-tenant-{n}" for n in range(1, VARIANTS + 1)]
        for name, file in zip(names, variants, strict=True):
            client.push_model(name, file)
        for name, file in others.items():
            for version in (1, 2):
                client.push_model(name, file, version=version)
        image = np.zeros((1, 3, 224, 224), np.float32)
        with console(browser, server) as page:
            deadline = time.monotonic() + 15
            while time.monotonic() < deadline:
                client.infer(names[0], image)
            bottom = page.locator("#caches").bounding_box()
            clip = {"x": 0, "y": 0, "width": 1240, "height": bottom["y"] + bottom["height"] + 10}
            picture = Image.open(io.BytesIO(page.screenshot(clip=clip, full_page=True)))
    picture.convert("RGB").quantize(128, Image.Quantize.MAXCOVERAGE).save(path, optimize=True)


if __name__ == "__main__":
    main(sys.argv[1])
