"""Takes the README's picture: `python -m tests.ops.screenshot docs/images/console.png`."""

import io
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.tenants import Heads, write_adapter
from tests.ops.browser import chromium, console
from tests.support import published, zoo
from tests.support.server import Server

TENANTS, HEADS, HEIGHT = 200, 40, 760


def main(path):
    base, heads = published.exported("reranker.legacy.eager"), Heads()
    with (
        chromium() as browser,
        tempfile.TemporaryDirectory() as folder,
        Server(Path(folder, "store"), "--memory-budget", 256 << 20) as server,
    ):
        client, rng = server.client, np.random.default_rng(0)
        client.push_model("reranker", base)
        for n in range(1, TENANTS + 1):
            adapter = write_adapter(Path(folder, "adapter"), n)
            client.push_adapter(f"tenant-{n}", adapter, base="reranker")
        for n in range(1, HEADS + 1):
            client.push_model(f"classifier-{n}", heads.file(n))
        with console(browser, server.url) as page:
            deadline = time.monotonic() + 40
            while time.monotonic() < deadline:
                tokens = zoo.tokens((1, int(rng.integers(8, 64))))
                client.infer(f"tenant-{rng.zipf(1.2) % TENANTS or TENANTS}", tokens)
            clip = {"x": 0, "y": 0, "width": 1240, "height": HEIGHT}
            picture = Image.open(io.BytesIO(page.screenshot(clip=clip)))
    picture.convert("RGB").quantize(128, Image.Quantize.MAXCOVERAGE).save(path, optimize=True)


if __name__ == "__main__":
    main(sys.argv[1])
