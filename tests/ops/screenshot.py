"""Takes the manual's pictures of the console: `python -m tests.ops.screenshot docs/images`."""

import io
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from packwell.formats.huggingface.sources import open_folder
from tests.models.minilm_adapter import MINILM, minilm_adapter
from tests.ops.browser import chromium, console
from tests.ops.console.user import User
from tests.support.server import Server

TENANTS, CLIENTS, SECONDS = 200, 16, 30
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def save(png, path):
    picture = Image.open(io.BytesIO(png)).convert("RGB")
    picture.quantize(128, Image.Quantize.MAXCOVERAGE).save(path, optimize=True)


def call_tenants(client, seed):
    rng, deadline = np.random.default_rng(seed), time.monotonic() + SECONDS
    while time.monotonic() < deadline:
        client.classify(f"tenant-{rng.zipf(1.2) % TENANTS or TENANTS}", "I was charged twice")


def main(images):
    base, reranker = (open_folder(f"hf://{name}") for name in (MINILM, RERANKER))
    with (
        chromium() as browser,
        tempfile.TemporaryDirectory() as folder,
        Server(Path(folder, "store"), "--memory-budget", 256 << 20) as server,
    ):
        client = server.client
        client.push_model("all-MiniLM-L6-v2", base)
        for n in range(1, TENANTS + 1):
            client.push_adapter(f"tenant-{n}", minilm_adapter(Path(folder, "adapter"), n))
        for precision in (None, "int8"):
            client.push_model("reranker", reranker, precision=precision)
            client.rerank("reranker", "A first query", ["It waits for its kernels."] * 3)

        with console(browser, server.url) as page, ThreadPoolExecutor(CLIENTS) as clients:
            calls = [clients.submit(call_tenants, client, seed) for seed in range(CLIENTS)]
            page.wait_for_timeout(1000 * (SECONDS - 2))
            top = {"x": 0, "y": 0, "width": 1240, "height": 560}
            save(page.screenshot(clip=top), images / "console.png")
            for call in calls:
                call.result()

            user = User(page, "mouse")
            user.type(page.get_by_role("searchbox"), "reranker")
            user.open("Try reranker:1")
            user.activate(comparison := user.dialog.get_by_text("Compare with").first)
            user.choose("Another model", "reranker:2")
            user.press("Add")
            user.activate(comparison)
            for _ in range(2):
                user.run("reranker:2")
            save(user.dialog.screenshot(), images / "try.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
